"""`--moe-router hash`."""

from dataclasses import replace

import torch
from torch import Tensor

from fairseq_moe.moe.record import Hints, Routing
from fairseq_moe.moe.routers.base import TOKEN_CHOICE, Router, register_router


@register_router("hash")
class HashRouter(Router):
    """Roller et al. (2021). Dictionaries run by frequency, so dealing ids spreads the load."""

    refuses = (*TOKEN_CHOICE, "gate_noise", "batch_prioritized_routing")
    learns = False

    def logits(self, tokens: Tensor) -> Tensor:
        return tokens.new_zeros(len(tokens), self.config.expert_count)

    def scores(self, logits: Tensor) -> Tensor:
        return logits + 1 / self.config.top_k

    def choose(self, scores: Tensor, hints: Hints) -> Tensor:
        ids, count = hints.need("ids")[:, None], self.config.expert_count
        ranks = torch.arange(self.config.top_k - 1, device=ids.device)
        others = ids + 1 + (ids // count + ranks) % max(count - 1, 1)
        return torch.cat((ids, others), 1) % count

    def forward(self, tokens: Tensor, hints: Hints | None = None) -> Routing:
        routing = super().forward(tokens, hints)
        certain = torch.zeros_like(routing.logits).scatter_(
            1, routing.choices, 1 / self.config.top_k
        )
        return replace(routing, probabilities=certain)
