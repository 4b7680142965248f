"""`--moe-router expert_choice`."""

import torch
from torch import Tensor

from fairseq_moe.moe.capacity import queue_positions
from fairseq_moe.moe.record import Hints
from fairseq_moe.moe.routers.base import TOKEN_CHOICE, register_router
from fairseq_moe.moe.routers.linear import SoftmaxRouter


@register_router("expert_choice")
class ExpertChoiceRouter(SoftmaxRouter):
    """Zhou et al. (2022): each expert takes its ceil(K n / E) best of a sentence's n tokens."""

    refuses = (*TOKEN_CHOICE, "capacity_factor")
    reads_whole_sentence = True

    def choose(self, scores: Tensor, hints: Hints) -> Tensor:
        sentences, count = hints.need("sentences"), self.config.expert_count
        best_first = scores.T.argsort(dim=1, descending=True, stable=True)
        ranks = torch.empty_like(best_first).scatter_(
            1, best_first, queue_positions(sentences[best_first])
        )
        lengths = torch.searchsorted(sentences, sentences, right=True) - torch.searchsorted(
            sentences, sentences
        )
        taken = (ranks * count < self.config.top_k * lengths).T
        scores, choices = scores.masked_fill(~taken, -1).sort(dim=1, descending=True, stable=True)
        return choices.masked_fill(scores < 0, count)
