"""Sentences to search for, as ids, and their way through the encoder."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fairseq_moe.kernels.capturing import Captured
from fairseq_moe.search.places import Sentences, Shape
from fairseq_moe.search.rules import Rules
from fairseq_moe.transformer.model import Transformer


class Request(NamedTuple):
    label: int
    source: Sequence[int]
    """Empty for a language model."""
    start: int
    """The decoder's first input."""
    limit: int
    """The most words before the end of the sentence."""
    prefix: Sequence[int]
    """The words to begin with, equally many in all requests. Padding leaves a step free."""
    languages: Sequence[int]
    """For each model: the target's place in its list of languages, if it routes by them."""


class Intake:
    """Turns requests into sentences that can enter places. Each call overwrites the last result."""

    def __init__(
        self,
        models: Sequence[Transformer],
        rules: Rules,
        shape: Shape,
        capturing: Callable[[list[Tensor], Tensor], Captured] | None = None,
    ) -> None:
        """`capturing` is given what the encoder writes, and which of its rows are padding."""
        self._models, self._pad = models, rules.pad
        self._sentences = Sentences.empty(models, rules.beam, shape._replace(length=0))
        self._sentences.beams.start()
        self._tokens = self._sentences.beams.words.new_empty(shape.places, shape.source_length)
        self._languages = self._tokens.new_zeros(len(models), shape.places)
        self._padding = torch.empty_like(self._tokens, dtype=torch.bool)
        self._run, self._keeps_padding = Captured(None), False
        if capturing and all(map(_ignores_padding, models)):
            written = [each for memory in self._sentences.memories for each in memory[1:]]
            self._run, self._keeps_padding = capturing(written, self._padding), True

    def __call__(self, requests: list[Request]) -> Sentences:
        beams, pad = self._sentences.beams, self._pad
        labels, sources, starts, limits, prefixes, languages = zip(*requests, strict=True)
        tokens = np.full(self._tokens.shape, pad)
        for row, source in zip(tokens, sources, strict=False):
            row[: len(source)] = source

        def fill(tensor: Tensor, values: ArrayLike) -> None:
            tensor.copy_(torch.from_numpy(np.asarray(values)), non_blocking=True)

        count = len(requests)
        fill(self._tokens, tokens)
        fill(self._padding, tokens == pad)
        fill(self._languages.T[:count], languages)
        fill(beams.words.T[:, :count], starts)
        beams.prefixes.fill_(pad)
        fill(beams.limits[:count], limits)
        fill(beams.prefixes[:count, : len(prefixes[0])], prefixes)
        if tokens.size:
            self._run(self._encode, 1)
        return Sentences(np.array(labels), beams, self._sentences.memories)

    def _encode(self) -> None:
        memories = self._sentences.memories
        for model, memory, own in zip(self._models, memories, self._languages, strict=True):
            languages = own if model.config.moe.route_by == "language" else None
            memory.encode(model, self._tokens, languages, keep_padding=self._keeps_padding)


def _ignores_padding(model: Transformer) -> bool:
    moe = model.config.moe
    return moe.router_class.reads_one_token and moe.route_by != "sentence"
