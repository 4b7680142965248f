"""The best continuations of each sentence, without sorting the whole vocabulary."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.counting import counting
from fairseq_moe.kernels.fusing import twins
from fairseq_moe.search.beams import Beams, Candidates
from fairseq_moe.search.rules import Rules, ban_repeats, log_probabilities
from fairseq_moe.transformer.layout import Layout

BLOCK = 32


def choose_words(logits: list[Tensor], beams: Beams, layout: Layout, rules: Rules) -> None:
    """Advance the beams, given each model's logits (T, V) for the rows of `layout`."""
    is_plain = len(logits) == 1 and rules.temperature == 1 and not rules.no_repeat_ngram_size
    if is_plain and (fused := twins()) is not None and rules.beam <= fused.MOST_HYPOTHESES:
        fused.choose_words(logits[0], beams, rules)
    else:
        scores = log_probabilities(logits, rules.temperature)
        beams.advance(_allowed_candidates(scores, beams, layout, rules), rules.eos)


def _allowed_candidates(scores: Tensor, beams: Beams, layout: Layout, rules: Rules) -> Candidates:
    def by_row(by_place: Tensor) -> Tensor:
        return layout.pack(by_place.expand(-1, rules.beam))

    scores[:, rules.pad] = -math.inf
    if rules.unk_penalty:
        scores[:, rules.unk] -= rules.unk_penalty
    steps, prefix_length = beams.steps[:, None], beams.prefixes.size(1) - 1
    forced = beams.prefixes.gather(1, steps.clamp_max(prefix_length))
    forced.masked_fill_(steps >= beams.limits[:, None], rules.eos)
    if_forced = layout.unpack(scores.gather(1, by_row(forced)[:, None]))[..., 0] + beams.totals

    if prefix_length < rules.min_length:  # As in fairseq, it does not hold within the prefixes.
        too_soon = (steps < rules.min_length) & (steps >= prefix_length)
        scores[:, rules.eos].masked_fill_(by_row(too_soon), -math.inf)
    if rules.no_repeat_ngram_size:
        ban_repeats(scores, layout.pack(beams.history(rules.pad)), rules.no_repeat_ngram_size)
    free = best_candidates(scores, layout, beams.totals, 2 * rules.beam)

    totals, parents = _top(F.pad(if_forced, (0, rules.beam), value=-math.inf), 2 * rules.beam)
    only, is_free = (totals, parents.clamp_max_(rules.beam - 1), forced), forced == rules.pad
    return Candidates(*(torch.where(is_free, *pair) for pair in zip(free, only, strict=True)))


def best_candidates(scores: Tensor, layout: Layout, totals: Tensor, count: int) -> Candidates:
    """Each place's `count` largest of `scores` (T, V) + `totals` (S, B), best first.

    They lie in the `count` blocks of words that have the largest maxima, and a maximum is far
    cheaper than a top-k. NaN counts as impossible.
    """
    vocabulary, device = scores.size(1), scores.device
    blocks = vocabulary // BLOCK
    if blocks <= count:
        values, places = _top((layout.unpack(scores) + totals[..., None]).flatten(1), count)
        return Candidates(values, places // vocabulary, places % vocabulary)

    # Block b holds the words b, b + blocks, ..., so that the maximum runs down columns.
    whole = blocks * BLOCK
    maxima = scores[:, :whole].unflatten(1, (BLOCK, blocks)).amax(1)
    for start in range(whole, vocabulary, blocks):
        rest = scores[:, start : start + blocks]
        maxima[:, : rest.size(1)].clamp_min_(rest)
    best = _top(layout.unpack(maxima).add_(totals[..., None]).flatten(1), count)[1]

    parents = best // blocks
    rows = layout.unpack(counting(len(scores), device)).gather(1, parents)
    words = (best % blocks)[..., None] + counting(-(-vocabulary // blocks), device, blocks)
    existing = words.clamp_max(vocabulary - 1)
    values = scores.take(existing.add(rows[..., None], alpha=vocabulary))
    values.add_(totals.gather(1, parents)[..., None]).masked_fill_(words != existing, -math.inf)
    values, chosen = _top(values.flatten(1), count)
    parents = parents.gather(1, chosen // words.size(2))
    return Candidates(values, parents, existing.flatten(1).gather(1, chosen))


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return values.nan_to_num_(-math.inf, math.inf, -math.inf).topk(count)
