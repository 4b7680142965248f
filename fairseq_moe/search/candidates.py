"""The best continuations of each sentence, without sorting the whole vocabulary."""

import math

import torch
from torch import Tensor

BLOCK = 32


def best_candidates(scores: Tensor, totals: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` largest of `scores` (B, beams, V) + `totals` (B, beams): values, beams, words.

    They lie in the `count` blocks of words that have the largest maxima, and a maximum is far
    cheaper than a top-k. NaN counts as impossible.
    """
    sentences, _, vocabulary = scores.shape
    blocks = vocabulary // BLOCK
    if blocks <= count:
        values, places = _top((scores + totals[..., None]).flatten(1), count)
        return values, places // vocabulary, places % vocabulary

    # Block b holds the words b, b + blocks, ..., so that the maximum runs down columns.
    whole = blocks * BLOCK
    maxima = scores[..., :whole].unflatten(-1, (BLOCK, blocks)).amax(2)
    for start in range(whole, vocabulary, blocks):
        rest = scores[..., start : start + blocks]
        head = maxima[..., : rest.size(-1)]
        torch.maximum(head, rest, out=head)
    best = _top(maxima.add_(totals[..., None]).flatten(1), count)[1]

    beams = best // blocks
    words = (best % blocks)[..., None] + torch.arange(0, vocabulary, blocks, device=scores.device)
    places = beams[..., None] * vocabulary + words.clamp_max(vocabulary - 1)
    values = scores.view(sentences, -1).gather(1, places.flatten(1)).view_as(places)
    values.add_(totals.gather(1, beams)[..., None]).masked_fill_(words >= vocabulary, -math.inf)
    values, chosen = _top(values.flatten(1), count)
    places = places.flatten(1).gather(1, chosen)
    return values, places // vocabulary, places % vocabulary


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return values.nan_to_num_(-math.inf, math.inf, -math.inf).topk(min(count, values.size(1)))
