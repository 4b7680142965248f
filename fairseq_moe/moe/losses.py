"""The auxiliary losses. A layer's are sums over real tokens, like the cross-entropy."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fairseq_moe.moe.record import Routing, share_of


def balance_loss(routing: Routing) -> Tensor:
    """The loss that the layer is set up for. It equals T when the experts are evenly loaded."""
    importance = routing.probabilities.sum(0)
    if routing.chance is not None:
        return (
            routing.token_count * (_unevenness(importance) + _unevenness(routing.chance.sum(0))) / 2
        )
    share = (
        share_of(routing.choices[:, 0], routing.expert_count)
        if routing.share is None
        else routing.share
    )
    return routing.expert_count * (importance * share).sum()


def _unevenness(totals: Tensor) -> Tensor:
    """One plus the squared coefficient of variation."""
    return totals.square().mean() / totals.mean().square().clamp_min(1e-12)


def z_loss(routing: Routing) -> Tensor:
    """ST-MoE's penalty on large router logits."""
    return routing.logits.logsumexp(-1).square().sum()


def budget_loss(routings: Iterable[Routing], budget: float) -> Tensor:
    """How far CMR's mean gate, over all layers and tokens, is from its budget."""
    gates = torch.cat([routing.gate for routing in routings if routing.gate is not None])
    return (gates.mean() - budget).abs()
