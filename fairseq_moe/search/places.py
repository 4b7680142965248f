"""A fixed number of places, which sentences enter and leave between steps."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.search.beams import Beams, Candidates
from fairseq_moe.search.candidates import choose_words
from fairseq_moe.search.finished import Trails
from fairseq_moe.search.memory import Memory
from fairseq_moe.search.rules import Rules
from fairseq_moe.transformer.layout import Layout
from fairseq_moe.transformer.model import Transformer

FREE = -1


class Shape(NamedTuple):
    places: int
    length: int
    """Positions. A sentence can take one step fewer."""
    source_length: int
    prefix_length: int = 0


@dataclass(frozen=True)
class Sentences:
    """At any stage of their search. Each tensor has a row for each."""

    labels: NDArray
    beams: Beams
    memories: list[Memory]

    @classmethod
    def empty(cls, models: Sequence[Transformer], beam: int, shape: Shape) -> "Sentences":
        places, length, source_length, prefix_length = shape
        memories = [Memory.empty(model, beam, places, length, source_length) for model in models]
        beams = Beams.empty(places, beam, length, prefix_length, memories[0].target.device)
        return cls(np.full(places, FREE), beams, memories)

    def tensors(self) -> list[Tensor]:
        return [*(tensor for memory in self.memories for tensor in memory), *self.beams.tensors()]

    def select(self, rows: NDArray) -> "Sentences":
        index = on_device(rows, self.beams.words.device)

        def of(tensors: Iterable[Tensor]) -> list[Tensor]:
            return [tensor.index_select(0, index) for tensor in tensors]

        beams = Beams._make((*of(self.beams[:-1]), Candidates(*of(self.beams.trail))))
        return Sentences(self.labels[rows], beams, [Memory(*of(each)) for each in self.memories])


class Places:
    def __init__(self, models: Sequence[Transformer], rules: Rules, shape: Shape) -> None:
        self.rules, self.shape = rules, shape
        self.contents = Sentences.empty(models, rules.beam, shape)
        self.labels, self.beams = self.contents.labels, self.contents.beams
        self.memories = self.contents.memories
        self._members = list(zip(models, self.memories, strict=True))

    def step(self) -> None:
        """From each hypothesis's last word to its next, with fixed shapes and no read by the host."""
        logits = [memory.logits(model, self.beams) for model, memory in self._members]
        choose_words(logits, self.beams, Layout(self.shape.places, self.rules.beam), self.rules)

    def trimmed_step(self) -> None:
        """The same for a host that reads for free: it leaves out idle rows and unused slots."""
        beams, layout = self.beams, Layout.of(self.beams.idle)
        logits = [memory.trimmed_logits(model, beams, layout) for model, memory in self._members]
        choose_words(logits, beams, layout, self.rules)

    def progress(self) -> tuple[NDArray, NDArray]:
        """`room` and `steps`, on the host."""
        return self.beams.room.cpu().numpy(), self.beams.steps.cpu().numpy()

    def admit(self, sentences: Sentences, first: int) -> int:
        """Fill free places with the sentences from `first` on, and return how many it took."""
        free = (self.labels == FREE).nonzero()[0][: len(sentences.labels) - first]
        rows, index = slice(first, first + len(free)), on_device(free, self.beams.words.device)
        self.labels[free] = sentences.labels[rows]
        for own, new in zip(self.contents.tensors(), sentences.tensors(), strict=True):
            if not new.numel():
                continue
            if own.shape[1:] != new.shape[1:]:
                if own.dtype is torch.bool:  # The masks hide the rest of the last sentence.
                    own.index_fill_(0, index, False)
                own = own[(slice(None), *map(slice, new.shape[1:]))]
            own.index_copy_(0, index, new[rows])
        return len(free)

    def take_unfinished(self, places: NDArray) -> Sentences:
        """They can go on in other places."""
        sentences = self.contents.select(places)
        self.beams.stop(on_device(places, self.beams.words.device))
        self.labels[places] = FREE
        return sentences

    def take_finished(self, places: NDArray, steps: NDArray) -> Trails:
        """`steps` are those of all places."""
        index, steps = on_device(places, self.beams.words.device), steps[places]
        trail = (each[:, : steps.max()].index_select(0, index) for each in self.beams.trail)
        totals, parents, words = (each.cpu().numpy() for each in trail)
        # A sentence that ran out of words may have met a NaN, which no mask would hide from the next.
        for place in places[totals[np.arange(len(places)), steps - 1, 0] == -math.inf]:
            for memory in self.memories:
                memory.target[place] = memory.source[place] = 0
        labels, self.labels[places] = self.labels[places].tolist(), FREE
        return Trails(labels, steps, totals, parents, words)
