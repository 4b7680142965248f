"""Puts the fast search behind fairseq's generator, wherever it gives the same result."""

import math
from dataclasses import replace
from typing import Any

import torch
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator, SequenceGeneratorWithAlignment
from numpy.typing import NDArray
from torch import Tensor

from fairseq_moe.errors import InputError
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


class MoEGenerator(SequenceGenerator):
    """A blank line gets a blank answer, and a model that gives NaN gets an error."""

    may_be_fast = False

    @property
    def is_fast(self) -> bool:
        return (
            self.may_be_fast
            and type(self.search) is BeamSearch
            and self.lm_model is None
            and self.token_indices_to_suppress is None
            and self.beam_size < self.vocab_size - 1  # A wider beam runs out of words.
        )

    def generate(
        self, models: Any, sample: dict[str, Any], **options: Any
    ) -> list[list[Hypothesis]]:
        source = sample["net_input"]["src_tokens"]
        if self.match_source_len:  # Main would count the end of the sentence too.
            lengths = ((source != self.pad) & (source != self.eos)).sum(1)
            sample = sample | {"net_input": sample["net_input"] | {"src_lengths": lengths}}
        results = super().generate(models, sample, **options)
        wordless = on_device(self.model.single_model.cfg.wordless_ids, source.device)
        for row in torch.isin(source, wordless).all(1).nonzero().flatten().tolist():
            results[row] = [self._blank(source) for _ in range(self.beam_size)]
        if not all(results):
            raise not_a_number()
        return results

    def _blank(self, source: Tensor) -> Hypothesis:
        zero, nothing = source.new_zeros(1, dtype=torch.float32), source.new_empty(0)
        ending = {"tokens": source.new_full((1,), self.eos), "positional_scores": zero.clone()}
        return ending | {"score": zero[0], "attention": nothing, "alignment": nothing}

    def _generate(
        self,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
        bos_token: int | None = None,
    ) -> list[list[Hypothesis]]:
        source = sample["net_input"]["src_tokens"]
        options = self._options(source.size(1))
        objects = constraints is not None or options.min_length > options.max_length
        if objects or not self.is_fast:
            return super()._generate(sample, prefix_tokens, constraints, bos_token)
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


class MoEAlignmentGenerator(MoEGenerator, SequenceGeneratorWithAlignment):
    """For --print-alignment."""


def not_a_number() -> InputError:
    return InputError(
        "the model's scores are NaN; use an earlier checkpoint if its training diverged, "
        "or drop --fp16 if that overflows."
    )
