"""Puts the fast search behind fairseq's generator, wherever it gives the same result."""

import math
from dataclasses import replace
from typing import Any

import torch
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import FairseqTask
from numpy.typing import NDArray
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.kernels.precision import autocast
from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.plugin.model import MoETransformerModel
from fairseq_moe.plugin.transformer.layer import Context
from fairseq_moe.plugin.transformer.layout import Layout
from fairseq_moe.search.beam import beam_search
from fairseq_moe.search.cache import BeamCache
from fairseq_moe.search.finished import Hypothesis
from fairseq_moe.search.rules import SearchOptions


class ModelDecoding:
    """One model part-way through a batch. A sentence's beams take the place of its positions."""

    def __init__(self, model: MoETransformerModel, src_tokens: Tensor, beam: int) -> None:
        self.decoder = decoder = model.decoder
        output, self.source_layout = model.encoder.encode(src_tokens)
        self.source: Tensor | None = output.x
        self.routing_key = output.routing_key
        heads, width = model.cfg.decoder.attention_heads, model.cfg.decoder.embed_dim
        empty = autocast(output.x.new_empty(len(src_tokens), heads, 0, width // heads))
        self.cache = BeamCache(len(decoder.layers), empty, beam)
        self.length = 0

    def logits(self, words: Tensor) -> Tensor:
        self.length += 1
        decoder = self.decoder
        layout, ids = Layout(len(words), words.size(1)), words.flatten()
        hints = decoder.hints(ids, layout, self.routing_key)
        context = Context(layout, self.cache.open_step(), self.source_layout, hints)
        x = decoder.embed_step(ids, self.length)
        output = decoder.run_layers(x, context, self.source, self.cache.layers)
        self.source = None  # The cache has its keys and values now.
        return decoder.output_layer(decoder.project(output.x)).unflatten(0, words.shape)

    def reorder(self, sentences: NDArray | None, parents: NDArray) -> None:
        self.cache.reorder(sentences, parents)
        if sentences is None:
            return
        kept = on_device(sentences, self.decoder.version.device)
        if (visible := self.source_layout.visible) is not None:
            self.source_layout = replace(self.source_layout, visible=visible[kept])
        if self.routing_key is not None:
            self.routing_key = self.routing_key[kept]


class EnsembleDecoding:
    def __init__(self, members: list[ModelDecoding], temperature: float) -> None:
        self.members, self.temperature = members, temperature

    def step(self, words: Tensor) -> Tensor:
        scores = [self._normalised(member.logits(words)) for member in self.members]
        if len(scores) == 1:
            return scores[0]
        return torch.stack(scores).logsumexp(0).sub_(math.log(len(scores)))

    def _normalised(self, logits: Tensor) -> Tensor:
        logits = (logits if self.temperature == 1 else logits.div_(self.temperature)).float()
        return torch.log_softmax(logits, -1, out=logits)

    def reorder(self, sentences: NDArray | None, parents: NDArray) -> None:
        for member in self.members:
            member.reorder(sentences, parents)


class FastGenerator(SequenceGenerator):
    def _generate(
        self,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
        bos_token: int | None = None,
    ) -> list[list[Hypothesis]]:
        source = sample["net_input"]["src_tokens"]
        options = self._options(source.size(1))
        if constraints is not None or options.min_length > options.max_length:
            return super()._generate(sample, prefix_tokens, constraints, bos_token)  # It objects.
        starts = source.new_full((len(source),), self.eos if bos_token is None else bos_token)
        with torch.inference_mode():
            members = [ModelDecoding(model, source, options.beam) for model in self.model.models]
            decoding = EnsembleDecoding(members, self.temperature)
            finished = beam_search(decoding, starts, prefix_tokens, options)
        return finished.ranked(options.length_penalty, source.device)

    def _options(self, source_width: int) -> SearchOptions:
        blocker = self.repeat_ngram_blocker
        return SearchOptions(
            beam=self.beam_size,
            pad=self.pad,
            unk=self.unk,
            eos=self.eos,
            min_length=self.min_len,
            max_length=min(int(self.max_len_a * source_width + self.max_len_b), self.max_len - 1),
            length_penalty=self.len_penalty if self.normalize_scores else 0,
            unk_penalty=self.unk_penalty,
            no_repeat_ngram_size=0 if blocker is None else blocker.no_repeat_ngram_size,
        )


@around(FairseqTask, "build_generator")
def _choose_the_search(
    build: Function, task: Any, models: Any, args: Any, *others: Any, **kwargs: Any
) -> Any:
    generator = build(task, models, args, *others, **kwargs)
    if (
        type(generator) is SequenceGenerator
        and type(generator.search) is BeamSearch
        and generator.lm_model is None
        and generator.token_indices_to_suppress is None
        and generator.beam_size < generator.vocab_size - 1  # A wider beam runs out of words.
        and not getattr(args, "retain_dropout", False)
        and all(
            type(m) is MoETransformerModel and m.plan.flags.moe_search == "auto" for m in models
        )
    ):
        generator.__class__ = FastGenerator  # The task's own arguments carry over.
    return generator
