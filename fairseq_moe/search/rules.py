"""Which words a hypothesis may take next."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Rules(NamedTuple):
    beam: int
    pad: int
    unk: int
    eos: int
    min_length: int = 1
    """It counts the words before the end of the sentence."""
    length_penalty: float = 1.0
    unk_penalty: float = 0.0
    temperature: float = 1.0
    no_repeat_ngram_size: int = 0


def log_probabilities(logits: list[Tensor], temperature: float) -> Tensor:
    """Each model's logits (T, V), which it overwrites -> the logarithm of their mean softmax."""
    wide = [(each if temperature == 1 else each.div_(temperature)).float() for each in logits]
    scores = [torch.log_softmax(each, -1, out=each) for each in wide]
    if len(scores) == 1:
        return scores[0]
    return torch.stack(scores).logsumexp(0).sub_(math.log(len(scores)))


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
