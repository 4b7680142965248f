"""Puts the fast search behind fairseq's generator, wherever it gives the same result."""

from typing import Any

import torch
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator, SequenceGeneratorWithAlignment
from torch import Tensor

from fairseq_moe.errors import not_a_number
from fairseq_moe.search.beam import beam_search
from fairseq_moe.search.decoding import EnsembleDecoding, ModelDecoding
from fairseq_moe.search.finished import Hypothesis
from fairseq_moe.search.rules import SearchOptions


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
        options = self._options(source.size(1))
        objects = constraints is not None or options.min_length > options.max_length
        if objects or not self.is_fast:
            return super()._generate(sample, prefix_tokens, constraints, bos_token)
        starts = source.new_full((len(source),), self.eos if bos_token is None else bos_token)
        with torch.inference_mode():
            members = [
                ModelDecoding(model, source, options.beam, model.target_languages(source))
                for model in self.model.models
            ]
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
