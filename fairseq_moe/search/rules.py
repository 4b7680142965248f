"""Which words a hypothesis may take next. Each rule edits log-probabilities in place."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SearchOptions:
    beam: int
    pad: int
    unk: int
    eos: int
    min_length: int
    max_length: int
    """Like `min_length`, it counts the words before the end of the sentence."""
    length_penalty: float
    unk_penalty: float
    no_repeat_ngram_size: int


def restrict(scores: Tensor, step: int, options: SearchOptions, forced: Tensor | None) -> None:
    """(B, beams, V). `forced` (B) is this step's prefix word, or padding for a free sentence."""
    scores[..., options.pad] = -math.inf
    if options.unk_penalty:
        scores[..., options.unk] -= options.unk_penalty
    if step >= options.max_length:
        scores[..., : options.eos] = scores[..., options.eos + 1 :] = -math.inf
    elif forced is not None:
        others = torch.arange(scores.size(-1), device=scores.device) != forced[:, None]
        scores.masked_fill_((others & (forced != options.pad)[:, None])[:, None], -math.inf)
    elif step < options.min_length:
        scores[..., options.eos] = -math.inf


def ban_repeats(scores: Tensor, words: Tensor, size: int) -> None:
    """(N, V), given the (N, L) words so far. A row's only possible word is never banned."""
    if words.size(1) < size:
        return
    ngrams = words.unfold(1, size, 1)
    repeats = (ngrams[..., :-1] == words[:, None, words.size(1) - size + 1 :]).all(-1)
    last_words = ngrams[..., -1]
    before = scores.gather(1, last_words)
    scores.scatter_add_(1, last_words, torch.zeros_like(before).masked_fill_(repeats, -math.inf))
    stuck = scores.amax(1, keepdim=True) == -math.inf
    scores.scatter_(1, last_words, torch.where(stuck, before, scores.gather(1, last_words)))
