"""Reads a sentence's finished hypotheses from its trail, on the host."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairseq_moe.search.rules import Rules


class Hypothesis(NamedTuple):
    words: list[int]
    totals: list[float]
    """The running sum of their log-probabilities."""
    score: float


Found = list[tuple[int, list[Hypothesis]]]
"""Sentences by their number, each with its best hypotheses."""


class Trails(NamedTuple):
    """Of N finished sentences."""

    labels: list[int]
    steps: NDArray
    """(N)"""
    totals: NDArray
    """(N, L, 2 B), like `parents` and `words`. See `Beams.trail`."""
    parents: NDArray
    words: NDArray

    def hypotheses(self, rules: Rules, wanted: int) -> Found:
        """A model that gives NaN has none."""
        rows, lasts, columns, scores = self._best_endings(rules, wanted)
        steps = np.arange(self.words.shape[1])
        paths = np.empty((len(steps), len(rows)), np.int64)
        for step in steps[::-1]:
            paths[step] = columns
            columns = np.where(step <= lasts, self.parents[rows, step, columns], columns)
        words, totals = (each[rows[:, None], steps, paths.T] for each in (self.words, self.totals))

        found: Found = [(label, []) for label in self.labels]
        parts = (each.tolist() for each in (rows, lasts + 1, words, totals, scores))
        for row, length, own_words, own_totals, score in zip(*parts, strict=True):
            found[row][1].append(Hypothesis(own_words[:length], own_totals[:length], score))
        return found

    def _best_endings(self, rules: Rules, wanted: int) -> tuple[NDArray, ...]:
        """Their rows, steps, columns and scores. Each row's best comes first."""
        beam = rules.beam
        ended = (self.words[..., beam:] == rules.eos) & (self.totals[..., beam:] > -math.inf)
        ended &= np.arange(ended.shape[1])[:, None] < self.steps[:, None, None]
        rows, lasts, ranks = ended.nonzero()
        scores = self.totals[rows, lasts, beam + ranks] / (lasts + 1.0) ** rules.length_penalty
        # As in fairseq, the first to arrive are kept, not the best.
        kept = (_places_among_equals(rows) < beam).nonzero()[0]
        best = kept[np.lexsort((-scores[kept], rows[kept]))]
        best = best[_places_among_equals(rows[best]) < wanted]
        return rows[best], lasts[best], beam + ranks[best], scores[best]


def _places_among_equals(ascending: NDArray) -> NDArray:
    return np.arange(len(ascending)) - ascending.searchsorted(ascending)
