"""The search loop. Its small bookkeeping arrays live on the host, in numpy."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.search.candidates import best_candidates
from fairseq_moe.search.finished import Finished
from fairseq_moe.search.rules import SearchOptions, ban_repeats, restrict


class Decoding(Protocol):
    """A model part-way through a batch."""

    def step(self, words: Tensor) -> Tensor:
        """Each hypothesis's last word (B, beams) -> fp32 log-probabilities (B, beams, V)."""

    def reorder(self, sentences: NDArray | None, parents: NDArray) -> None:
        """Keep these sentences (None for all), then continue the hypotheses `parents` (B, beam)."""


@dataclass
class _Beams:
    """The unfinished hypotheses. Position 0 is the start symbol, with a total of 0."""

    sentences: NDArray
    """(B) Places in the original batch."""
    words: NDArray
    """(B, beams, L)"""
    totals: NDArray
    """(B, beams, L) Running sums of log-probabilities."""

    def extended(
        self, rows: NDArray, parents: NDArray, words: NDArray, totals: NDArray
    ) -> tuple[NDArray, NDArray]:
        return (
            np.concatenate((self.words[rows, parents], words[..., None]), -1),
            np.concatenate((self.totals[rows, parents], totals[..., None]), -1),
        )


def beam_search(
    decoding: Decoding, starts: Tensor, prefixes: Tensor | None, options: SearchOptions
) -> Finished:
    """`starts` (B) are the decoder's first inputs; `prefixes` (B, P) are padded on the right."""
    count, beam, device = len(starts), options.beam, starts.device
    prefix_words = np.zeros((count, 0)) if prefixes is None else prefixes.cpu().numpy()
    beams = _Beams(
        np.arange(count), starts.cpu().numpy()[:, None, None], np.zeros((count, 1, 1), np.float32)
    )
    finished = Finished(count, beam)

    for step in range(options.max_length + 1):
        scores = decoding.step(on_device(beams.words[..., -1], device))
        forcing = step < min(prefix_words.shape[1], options.max_length)
        forced = prefix_words[beams.sentences, step] if forcing else None
        totals, parents, words = _candidates(scores, beams, forced, step, options)

        # Of twice `beam` candidates, the first `beam` may end, and the first `beam` others go on.
        ending = (words == options.eos) & (totals > -np.inf)
        if ending[:, :beam].any():
            rows, ranks = ends = finished.admit(beams.sentences, ending[:, :beam]).nonzero()
            history = beams.extended(rows, parents[ends], words[ends], totals[rows, ranks])
            finished.add(beams.sentences[rows], *(array[:, 1:] for array in history))

        going_on = ~ending & (totals > -np.inf)
        active = (finished.room[beams.sentences] > 0) & going_on.any(1)
        if not active.any():
            break
        kept = _fill_gaps(active)
        chosen = kept[:, None], ending[kept].argsort(1, kind="stable")[:, :beam]
        history = beams.extended(kept[:, None], parents[chosen], words[chosen], totals[chosen])
        beams = _Beams(beams.sentences[kept], *history)
        decoding.reorder(None if active.all() else kept, parents[chosen])
    return finished


def _candidates(
    scores: Tensor, beams: _Beams, forced: NDArray | None, step: int, options: SearchOptions
) -> tuple[NDArray, NDArray, NDArray]:
    """Totals, parents and words, each (B, 2 * beam), best first."""

    device = scores.device
    restrict(scores, step, options, None if forced is None else on_device(forced, device))
    if options.no_repeat_ngram_size:
        history = on_device(beams.words[..., 1:], device).flatten(0, 1)
        ban_repeats(scores.flatten(0, 1), history, options.no_repeat_ngram_size)
    best = best_candidates(scores, on_device(beams.totals[..., -1], device), 2 * options.beam)
    # One transfer, and so one wait for a GPU. The totals travel as their bits.
    packed = torch.stack((best[0].view(torch.int32).long(), *best[1:])).cpu().numpy()
    totals, parents, words = packed[0].astype(np.int32).view(np.float32), packed[1], packed[2]
    if forced is not None and step:
        # fairseq answers a prefix that ends the sentence with `beam` copies of it.
        for array in (totals, parents, words):
            array[forced == options.eos] = array[forced == options.eos, :1]
    return totals, parents, words


def _fill_gaps(active: NDArray) -> NDArray:
    """The active rows, in an order that moves as few of them as it can."""
    order = np.arange(active.sum())
    order[~active[: len(order)]] = len(order) + active[len(order) :].nonzero()[0]
    return order
