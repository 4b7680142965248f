"""Reads a sentence's finished hypotheses from its trail, on the host."""

import math
from typing import NamedTuple

from numpy.typing import NDArray

from fairseq_moe.search.rules import Rules


class Hypothesis(NamedTuple):
    words: list[int]
    totals: list[float]
    """The running sum of their log-probabilities."""
    score: float


Found = list[tuple[int, list[Hypothesis]]]
"""Sentences by their number, each with its best hypotheses."""


def hypotheses(
    totals: NDArray, parents: NDArray, words: NDArray, steps: NDArray, rules: Rules, wanted: int
) -> list[list[Hypothesis]]:
    """Each sentence's best first, from the trails (N, L, 2 B). A model that gives NaN has none."""
    beam = rules.beam
    ended = (words[..., beam:] == rules.eos) & (totals[..., beam:] > -math.inf)
    endings: list[list[tuple[float, int, int]]] = [[] for _ in steps]
    for row, step, rank in zip(*(index.tolist() for index in ended.nonzero()), strict=True):
        # As in fairseq, the first to arrive are kept, not the best.
        if step < steps.item(row) and len(endings[row]) < beam:
            score = totals.item(row, step, beam + rank) / (step + 1) ** rules.length_penalty
            endings[row].append((score, step, beam + rank))

    def traced(row: int, score: float, last: int, column: int) -> Hypothesis:
        own_words, own_totals = [], []
        for step in range(last, -1, -1):
            own_words.append(words.item(row, step, column))
            own_totals.append(totals.item(row, step, column))
            column = parents.item(row, step, column)
        return Hypothesis(own_words[::-1], own_totals[::-1], score)

    return [
        [traced(row, *ending) for ending in sorted(own, key=lambda ending: -ending[0])[:wanted]]
        for row, own in enumerate(endings)
    ]
