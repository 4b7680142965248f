"""From a step's logits to the best candidates. Most logits are read once, and none is written.

The first kernel sums up each *group* of neighbouring words. The second takes one candidate at a
time, from the group with the best word left.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

MOST_HYPOTHESES = 32  # In a place. All their groups must fit in registers.
GROUPS = 256  # At most, in a row.
IMPOSSIBLE = tl.constexpr(float("-inf"))


def choose_words(logits: Tensor, beams: Any, rules: Any) -> None:
    """For one model's logits (S B, V), at a temperature of 1 and with no ban on repeats."""
    (places, beam), vocabulary = beams.words.shape, logits.size(1)
    size = max(128, triton.next_power_of_2(triton.cdiv(vocabulary, GROUPS)))
    groups = triton.next_power_of_2(triton.cdiv(vocabulary, size))
    tile = max(1, min(groups, 4096 // size))
    maxima, sums = (beams.totals.new_empty(len(logits), groups) for _ in range(2))
    best = beams.trail._make(each.new_empty(places, 2 * beam) for each in beams.trail)
    arguments = (
        *(logits, beams.totals, maxima, sums, beams.steps, beams.limits, beams.prefixes),
        *(beams.prefixes.size(1) - 1, rules.min_length, float(rules.unk_penalty)),
    )
    known = {"PAD": rules.pad, "UNK": rules.unk, "EOS": rules.eos, "BEAM": beam}
    known |= {"WORDS": vocabulary, "GROUPS": groups, "SIZE": size}
    groups_kernel[len(logits), groups // tile](*arguments, **known, TILE=tile)
    candidates_kernel[(places,)](*arguments, *best, **known, BEAMS=triton.next_power_of_2(beam))
    beams.advance(best, rules.eos)


@triton.jit
def _rule(place, steps, limits, prefixes, last_prefix, min_length, EOS):
    """The word that this step must take, or padding, and whether it is too soon to end."""
    step = tl.load(steps + place)
    forced = tl.load(prefixes + place * (last_prefix + 1) + tl.minimum(step, last_prefix))
    forced = tl.where(step >= tl.load(limits + place), EOS, forced)
    return forced.to(tl.int32), (step >= last_prefix) & (step < min_length)


@triton.jit
def _allowed(values, words, forced, too_soon, unk_penalty, PAD, UNK, EOS):
    free = (words != PAD) & (words != tl.where(too_soon, EOS, PAD))
    values = tl.where(words == UNK, values - unk_penalty, values)
    return tl.where(tl.where(forced == PAD, free, words == forced), values, IMPOSSIBLE)


@triton.jit
def _log_sum_exp(values):
    """Of each row. It keeps a NaN."""
    peak = tl.maximum(tl.max(values, 1), -1e30)
    return peak + tl.log(tl.sum(tl.exp(values - peak[:, None]), 1))


@triton.jit(do_not_specialize=["last_prefix", "min_length"])
def groups_kernel(
    logits, totals, maxima, sums, steps, limits, prefixes, last_prefix, min_length, unk_penalty,
    PAD: tl.constexpr, UNK: tl.constexpr, EOS: tl.constexpr, BEAM: tl.constexpr, WORDS: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each group's best allowed logit, and the log-sum-exp of all its logits."""
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    words = group[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    inside = words < tl.where(tl.load(totals + row) > IMPOSSIBLE, WORDS, 0)  # Not if it is idle.
    values = tl.load(logits + row * WORDS + words, inside, IMPOSSIBLE).to(tl.float32)
    forced, too_soon = _rule(row // BEAM, steps, limits, prefixes, last_prefix, min_length, EOS)
    allowed = _allowed(values, words, forced, too_soon, unk_penalty, PAD, UNK, EOS)
    tl.store(maxima + row * GROUPS + group, tl.max(allowed, 1))
    tl.store(sums + row * GROUPS + group, _log_sum_exp(values))


@triton.jit
def _without_nan(scores):
    return tl.where(scores == scores, scores, IMPOSSIBLE)


@triton.jit(do_not_specialize=["last_prefix", "min_length"])
def candidates_kernel(
    logits, totals, maxima, sums, steps, limits, prefixes, last_prefix, min_length, unk_penalty,
    best_totals, best_parents, best_words,
    PAD: tl.constexpr, UNK: tl.constexpr, EOS: tl.constexpr, BEAM: tl.constexpr, WORDS: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, BEAMS: tl.constexpr,
):  # fmt: skip
    place, beams = tl.program_id(0).to(tl.int64), tl.arange(0, BEAMS)
    forced, too_soon = _rule(place, steps, limits, prefixes, last_prefix, min_length, EOS)
    groups = beams[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]
    cells, real = place * BEAM * GROUPS + groups, (beams < BEAM)[:, None]
    shifts = tl.load(totals + place * BEAM + beams, beams < BEAM, IMPOSSIBLE)
    shifts = _without_nan(shifts - _log_sum_exp(tl.load(sums + cells, real, IMPOSSIBLE)))
    left = _without_nan(tl.load(maxima + cells, real, IMPOSSIBLE) + shifts[:, None])
    left, groups = tl.reshape(left, (BEAMS * GROUPS,)), tl.arange(0, BEAMS * GROUPS)

    # Equal scores go in the order of their ids, so what is left is all that sorts after the last.
    last_score, last_id = float("inf"), tl.full((), -1, tl.int32)
    for rank in range(2 * BEAM):
        score, group = tl.max(left, 0, return_indices=True)
        parent, words = group // GROUPS, group % GROUPS * SIZE + tl.arange(0, SIZE)
        ids = group * SIZE + tl.arange(0, SIZE)
        values = tl.load(
            logits + (place * BEAM + parent) * WORDS + words, words < WORDS, IMPOSSIBLE
        )
        scores = _allowed(
            values.to(tl.float32), words, forced, too_soon, unk_penalty, PAD, UNK, EOS
        )
        scores = _without_nan(scores + tl.sum(tl.where(beams == parent, shifts, 0), 0))
        is_next = (scores == score) & (ids > tl.where(score < last_score, -1, last_id))
        last_score, last_id = score, tl.min(tl.where(is_next, ids, BEAMS * GROUPS * SIZE), 0)
        later = (scores < score) | ((scores == score) & (ids > last_id))
        left = tl.where(groups == group, tl.max(tl.where(later, scores, IMPOSSIBLE), 0), left)

        cell, word = place * 2 * BEAM + rank, last_id % (GROUPS * SIZE)
        tl.store(best_totals + cell, score)
        tl.store(best_parents + cell, parent)
        tl.store(best_words + cell, tl.where(score > IMPOSSIBLE, word, PAD))
