"""From a step's logits to the next step's beams. The log-probabilities are never written."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from fairseq_moe.kernels.native.kernel import (
    Bools2,
    Bools3,
    Floats1,
    Floats2,
    Floats3,
    Ints1,
    Ints2,
    Ints3,
    Kernel,
    helper,
)
from fairseq_moe.kernels.native.launching import launch, new
from fairseq_moe.kernels.native.vectors import (
    LANES,
    any_above,
    exp,
    largest_of,
    load,
    maximum,
    save,
    total,
    vector,
)

MOST_HYPOTHESES = math.inf
BLOCK = 8 * LANES


def choose_words(logits: Tensor, beams: Any, rules: Any) -> None:
    """For one model's logits (S B, V), at a temperature of 1 and with no ban on repeats."""
    places, beam = beams.words.shape
    shape = places, 2 * beam
    candidates = new(*shape), *(new(*shape, dtype=beams.words.dtype) for _ in range(2))
    state = beams.totals, beams.idle, beams.steps
    limits = beams.limits, beams.prefixes, rules.min_length, rules.unk_penalty
    symbols = rules.pad, rules.unk, rules.eos
    arguments = logits, *state, *limits, *symbols, *candidates
    launch(_best_candidates, places, 32 * logits.numel(), *arguments)
    current = beams.words, beams.positions, beams.visible.flatten(2), beams.room
    launch(_advance, places, 0, *candidates, *state, *current, *beams.trail, rules.eos)


@helper
def _log_sum_exp(logits: Floats1, peaks: Floats1) -> float:
    """It also fills `peaks`: for each `BLOCK` of logits, the largest in each lane."""
    for first in range(0, len(logits), BLOCK):
        best = vector(-math.inf)
        for start in range(first, first + BLOCK, LANES):
            best = maximum(best, load(logits, start, -math.inf))
        save(peaks, first // BLOCK * LANES, best)
    peak, sums = largest_of(peaks), vector(0)
    for start in range(0, len(logits), LANES):
        sums = sums + exp(load(logits, start, -math.inf) - peak)
    return peak + np.log(total(sums))


@helper
def _offer(
    totals: Floats1, parents: Ints1, words: Ints1, score: float, parent: int, word: int
) -> None:
    """Insert it if it beats the last, keeping the best first."""
    rank = len(totals) - 1
    if score > totals[rank]:
        while rank and score > totals[rank - 1]:
            totals[rank], parents[rank] = totals[rank - 1], parents[rank - 1]
            words[rank] = words[rank - 1]
            rank -= 1
        totals[rank], parents[rank], words[rank] = score, parent, word


@Kernel
def _best_candidates(
    start: int,
    stop: int,
    logits: Floats2,
    totals: Floats2,
    idle: Bools2,
    steps: Ints1,
    limits: Ints1,
    prefixes: Ints2,
    min_length: int,
    unk_penalty: float,
    pad: int,
    unk: int,
    eos: int,
    best_totals: Floats2,
    best_parents: Ints2,
    best_words: Ints2,
) -> None:
    beams, last_prefix = totals.shape[1], prefixes.shape[1] - 1
    peaks = np.empty(-(-logits.shape[1] // BLOCK) * LANES, np.float32)
    for place in range(start, stop):
        best, parents, words = best_totals[place], best_parents[place], best_words[place]
        for rank in range(len(best)):
            best[rank], parents[rank], words[rank] = -math.inf, 0, pad
        step = steps[place]
        forced = eos if step >= limits[place] else prefixes[place, min(step, last_prefix)]
        for beam in range(beams):
            if idle[place, beam]:
                continue
            row, so_far = logits[place * beams + beam], totals[place, beam]
            normaliser = _log_sum_exp(row, peaks)
            row[pad] = -math.inf
            row[unk] -= unk_penalty
            if forced != pad:
                _offer(best, parents, words, row[forced] - normaliser + so_far, beam, forced)
                continue
            if last_prefix <= step < min_length:
                row[eos] = -math.inf
            peaks[unk // BLOCK * LANES + unk % LANES] = math.inf  # Its penalty may be negative.
            for first in range(0, len(peaks), LANES):
                if not any_above(load(peaks, first, 0) - normaliser + so_far, best[-1]):
                    continue
                for lane in range(LANES):
                    if peaks[first + lane] - normaliser + so_far > best[-1]:
                        left = first // LANES * BLOCK
                        for word in range(left + lane, min(left + BLOCK, len(row)), LANES):
                            score = row[word] - normaliser + so_far
                            _offer(best, parents, words, score, beam, word)


@Kernel
def _advance(
    start: int,
    stop: int,
    best_totals: Floats2,
    best_parents: Ints2,
    best_words: Ints2,
    totals: Floats2,
    idle: Bools2,
    steps: Ints1,
    words: Ints2,
    positions: Ints2,
    visible: Bools3,
    room: Ints1,
    trail_totals: Floats3,
    trail_parents: Ints3,
    trail_words: Ints3,
    eos: int,
) -> None:
    beams = totals.shape[1]
    ranks, before = np.empty(3 * beams, np.int64), np.empty(visible.shape[1:], np.bool_)
    for place in range(start, stop):
        if room[place] <= 0:
            continue
        step, count = steps[place], 0
        for rank in range(2 * beams):
            if best_words[place, rank] != eos or best_totals[place, rank] == -math.inf:
                ranks[count], count = rank, count + 1
            elif rank < beams:
                room[place] -= 1
        for column in range(2 * beams):
            rank = ranks[column] if column < beams else column - beams
            trail_totals[place, step, column] = best_totals[place, rank]
            trail_parents[place, step, column] = best_parents[place, rank]
            trail_words[place, step, column] = best_words[place, rank]
        if trail_totals[place, step, 0] == -math.inf:
            room[place] = 0
        steps[place], goes_on, used = step + 1, room[place] > 0, (step + 1) * beams
        for beam in range(beams):
            for slot in range(used):
                before[beam, slot] = visible[place, beam, slot]
        for beam in range(beams):
            words[place, beam] = trail_words[place, step, beam]
            totals[place, beam] = trail_totals[place, step, beam] if goes_on else -math.inf
            idle[place, beam] = totals[place, beam] == -math.inf
            positions[place, beam] = (step + 1) * goes_on
            parent = trail_parents[place, step, beam]
            for slot in range(used):
                visible[place, beam, slot] = before[parent, slot]
            visible[place, beam, positions[place, beam] * beams + beam] = True
