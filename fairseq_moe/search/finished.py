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


def hypotheses(
    totals: NDArray, parents: NDArray, words: NDArray, rules: Rules, wanted: int
) -> list[Hypothesis]:
    """The best first, from one place's trail (steps, 2 B). A model that gives NaN has none."""
    beam = rules.beam
    ended = (words[:, beam:] == rules.eos) & (totals[:, beam:] > -math.inf)
    # As in fairseq, the first to arrive are kept, not the best.
    steps, ranks = (index[:beam] for index in ended.nonzero())
    columns = ranks + beam
    scores = totals[steps, columns] / ((steps + 1.0) ** rules.length_penalty).astype(np.float32)

    def traced(last: int, column: int, score: float) -> Hypothesis:
        path = [column]
        for step in range(last, 0, -1):
            path.append(parents.item(step, path[-1]))
        index = np.arange(last + 1), np.array(path[::-1])
        return Hypothesis(words[index].tolist(), totals[index].tolist(), score)

    best = (-scores).argsort(kind="stable")[:wanted]
    return [traced(steps.item(n), columns.item(n), scores.item(n)) for n in best]
