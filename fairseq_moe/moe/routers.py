"""The choices of `--moe-router`."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_moe.moe.capacity import queue_positions
from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.router import Router, register_router
from fairseq_moe.moe.routing import Hints, Routing, share_of

COSINE_RANK = 64
LARGEST_COSINE_SCALE = 100
SINKHORN_STEPS = 20

# Settings that presume that each token picks its experts by their scores.
TOKEN_CHOICE = (
    "route_by",
    "bias_update_rate",
    "second_expert_policy",
    "balance_loss",
    "balance_scope",
)


def _matrix(rows: int, columns: int) -> nn.Parameter:
    """Initialised like the weight of `nn.Linear`."""
    return nn.Parameter(torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5))


@register_router("softmax")
class SoftmaxRouter(Router):
    """Shazeer et al. (2017), Lepikhin et al. (2020)."""

    def __init__(self, model_dim: int, config: MoEConfig) -> None:
        super().__init__(model_dim, config)
        self.weight = _matrix(config.expert_count, model_dim)

    def logits(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight.float())


@register_router("sigmoid")
class SigmoidRouter(SoftmaxRouter):
    """DeepSeek-V3: each expert is scored on its own."""

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


@register_router("cosine")
class CosineRouter(Router):
    """Chi et al. (2022): angles in a low-rank space, with a learned temperature."""

    def __init__(self, model_dim: int, config: MoEConfig) -> None:
        super().__init__(model_dim, config)
        rank = min(COSINE_RANK, max(2, model_dim // 4))
        self.projection = _matrix(rank, model_dim)
        self.weight = _matrix(config.expert_count, rank)
        self.log_scale = nn.Parameter(torch.full((1,), math.log(2)))

    def logits(self, tokens: Tensor) -> Tensor:
        directions = F.normalize(F.linear(tokens, self.projection.float()))
        scale = self.log_scale.float().clamp_max(math.log(LARGEST_COSINE_SCALE)).exp()
        return F.linear(directions, scale * F.normalize(self.weight.float()))


@register_router("hash")
class HashRouter(Router):
    """Roller et al. (2021). Dictionaries run by frequency, so dealing ids spreads the load."""

    refuses = (*TOKEN_CHOICE, "gate_noise", "batch_prioritized_routing")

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


@register_router("balanced")
class BalancedRouter(SoftmaxRouter):
    """Clark et al. (2022): in training, Sinkhorn's scaling gives each expert an equal share."""

    refuses = ("bias_update_rate", "balance_loss", "balance_scope")

    def choose(self, scores: Tensor, hints: Hints) -> Tensor:
        if self.training and len(scores):
            plan = scores.clamp_min(1e-15)
            for _ in range(SINKHORN_STEPS):
                plan = plan / plan.sum(0)
                plan = plan / plan.sum(1, keepdim=True)
            scores = plan
        return super().choose(scores, hints)

    def forward(self, tokens: Tensor, hints: Hints | None = None) -> Routing:
        """The loss balances the router's own choices, since those are what evaluation uses."""
        routing = super().forward(tokens, hints)
        return replace(routing, share=share_of(routing.logits.argmax(1), routing.expert_count))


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
