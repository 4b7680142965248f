"""Collects finished hypotheses, in fairseq's format."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairseq_moe.kernels.transfer import on_device

Hypothesis = dict[str, Tensor]


class Finished:
    def __init__(self, sentences: int, beam: int) -> None:
        self.room = np.full(sentences, beam)
        self._batches: list[tuple[NDArray, NDArray, NDArray]] = []

    def admit(self, sentences: NDArray, ending: NDArray) -> NDArray:
        """Of the (B, beam) candidates that end, the first to arrive get a place, not the best."""
        admitted = ending & (ending.cumsum(1) <= self.room[sentences, None])
        self.room[sentences] -= admitted.sum(1)
        return admitted

    def add(self, sentences: NDArray, words: NDArray, totals: NDArray) -> None:
        """(N), and for hypotheses of one length their words and running scores, (N, L)."""
        self._batches.append((sentences, words, totals))

    def best(self, length_penalty: float) -> list[list[int]]:
        """The words of each sentence's best hypothesis, or none if it has no hypothesis."""
        best: list[list[int]] = [[] for _ in self.room]
        highest = np.full(len(best), -np.inf)
        for sentences, words, totals in self._batches:
            scores = _scores(totals, length_penalty)
            for sentence, score, row in zip(sentences, scores, words, strict=True):
                if score > highest[sentence]:
                    highest[sentence], best[sentence] = score, row.tolist()
        return best

    def ranked(self, length_penalty: float, device: torch.device) -> list[list[Hypothesis]]:
        found: list[list[tuple[float, Hypothesis]]] = [[] for _ in self.room]
        nothing = torch.empty(0, device=device)
        for sentences, words, totals in self._batches:
            scores = _scores(totals, length_penalty)
            positional = np.diff(totals, prepend=np.float32(0))
            tensors = (on_device(array, device) for array in (words, scores, positional))
            for sentence, rank, *values in zip(sentences, scores, *tensors, strict=True):
                hypothesis = dict(
                    zip(("tokens", "score", "positional_scores"), values, strict=True)
                )
                found[sentence].append(
                    (rank, hypothesis | {"attention": nothing, "alignment": nothing})
                )
        return [
            [hypothesis for _, hypothesis in sorted(pairs, key=lambda pair: -pair[0])]
            for pairs in found
        ]


def _scores(totals: NDArray, length_penalty: float) -> NDArray:
    return totals[:, -1] / np.float32(totals.shape[1] ** length_penalty)
