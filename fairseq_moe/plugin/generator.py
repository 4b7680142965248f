"""Puts the fast search behind fairseq's generator, wherever it gives the same result."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator, SequenceGeneratorWithAlignment
from torch import Tensor

from fairseq_moe.errors import not_a_number
from fairseq_moe.kernels.dtypes import autocasting
from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.search import finished
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.search.searcher import Searcher

Hypothesis = dict[str, Tensor]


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
        for row in self.model.single_model.blank_rows(source):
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
        limit = min(int(self.max_len_a * source.size(1) + self.max_len_b), self.max_len - 1)
        if constraints is not None or self.min_len > limit or not self.is_fast:
            return super()._generate(sample, prefix_tokens, constraints, bos_token)
        start = self.eos if bos_token is None else bos_token
        requests = self._requests(source, start, limit, prefix_tokens)
        found: dict[int, list[finished.Hypothesis]] = {}
        self._searcher(source.device).search(requests, self._rules(), self.beam_size, found.update)
        ranked = [self._with_copies(found[request.label], request) for request in requests]
        return _as_tensors(ranked, source.device)

    def _searcher(self, device: torch.device) -> Searcher:
        models = list(self.model.models)
        if all(model.shared_searcher for model in models) and not autocasting(device):
            return models[0].shared_searcher.of(models)
        return Searcher(models, is_fixed=False)

    def _requests(
        self, source: Tensor, start: int, limit: int, prefixes: Tensor | None
    ) -> list[Request]:
        count, models = len(source), self.model.models
        sources = source.tolist() if models[0].config.encoder else [[]] * count
        forced = [[]] * count if prefixes is None else prefixes[:, :limit].tolist()
        by_model = (model.target_languages(source) for model in models)
        languages = [[0] * count if each is None else each.tolist() for each in by_model]
        return [
            Request(row, [word for word in words if word != self.pad], start, limit, prefix, own)
            for row, (words, prefix, *own) in enumerate(
                zip(sources, forced, *languages, strict=True)
            )
        ]

    def _rules(self) -> Rules:
        blocker = self.repeat_ngram_blocker
        return Rules(
            beam=self.beam_size,
            pad=self.pad,
            unk=self.unk,
            eos=self.eos,
            min_length=self.min_len,
            length_penalty=self.len_penalty if self.normalize_scores else 0,
            unk_penalty=self.unk_penalty,
            temperature=self.temperature,
            no_repeat_ngram_size=0 if blocker is None else blocker.no_repeat_ngram_size,
        )

    def _with_copies(
        self, found: list[finished.Hypothesis], request: Request
    ) -> list[finished.Hypothesis]:
        """fairseq answers a prefix that ends the sentence with a beam of copies."""
        was_ended = len(found) == 1 and self.eos in request.prefix[1 : len(found[0].words)]
        return found * self.beam_size if was_ended else found


def _as_tensors(
    ranked: list[list[finished.Hypothesis]], device: torch.device
) -> list[list[Hypothesis]]:
    """They are views of three tensors, and so reach a GPU in three copies."""
    flat = [hypothesis for found in ranked for hypothesis in found]
    lengths = [len(each.words) for each in flat]
    words = np.array([word for each in flat for word in each.words], np.int64)
    gains = [b - a for each in flat for a, b in pairwise([0.0, *each.totals])]
    parts = zip(
        on_device(words, device).split(lengths),
        on_device(np.array([each.score for each in flat], np.float32), device),
        on_device(np.array(gains, np.float32), device).split(lengths),
        strict=True,
    )
    keys, nothing = ("tokens", "score", "positional_scores"), torch.empty(0, device=device)
    unused = {"attention": nothing, "alignment": nothing}
    return [[dict(zip(keys, next(parts), strict=True)) | unused for _ in found] for found in ranked]


class MoEAlignmentGenerator(MoEGenerator, SequenceGeneratorWithAlignment):
    """For --print-alignment."""
