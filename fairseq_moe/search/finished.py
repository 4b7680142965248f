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

    def ranked(self, length_penalty: float, device: torch.device) -> list[list[Hypothesis]]:
        found: list[list[tuple[float, Hypothesis]]] = [[] for _ in self.room]
        nothing = torch.empty(0, device=device)
        for sentences, words, totals in self._batches:
            scores = totals[:, -1] / np.float32(words.shape[1] ** length_penalty)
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
