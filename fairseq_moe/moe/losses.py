"""The auxiliary losses. A layer's are sums over real tokens, like the cross-entropy."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fairseq_moe.moe.record import Routing, share_of


def balance_loss(routing: Routing) -> Tensor:
    """The loss that the layer is set up for. It equals T when the experts are evenly loaded."""
    importance, count = routing.total(routing.probabilities), routing.expert_count
    if routing.chance is not None:
        unevenness = _unevenness(importance) + _unevenness(routing.total(routing.chance))
        return routing.token_count * unevenness.sum() / 2
    share = routing.share
    if share is None:
        share = share_of(routing.choices[..., 0], count, routing.token_count)
    return (importance * (count * share)).sum()


def _unevenness(totals: Tensor) -> Tensor:
    """One plus the squared coefficient of variation."""
    return totals.square().mean(-1) / totals.mean(-1).square().clamp_min(1e-12)


def z_loss(routing: Routing) -> Tensor:
    """ST-MoE's penalty on large router logits."""
    return routing.total(routing.logits.logsumexp(-1, keepdim=True).square()).sum()


def entropy(routing: Routing) -> Tensor:
    """Of the router's probabilities, in nats."""
    # torch's `entr` and `xlogy` are compiled at run time on a GPU, which can fail.
    probabilities = routing.probabilities
    return -routing.total(probabilities * probabilities.clamp_min(1e-30).log()).sum()


def budget_loss(routings: Iterable[Routing], budget: float) -> Tensor:
    """How far CMR's mean gate, over all layers and tokens, is from its budget."""
    gates = torch.cat([routing.gate.flatten() for routing in routings if routing.gate is not None])
    return (gates.mean() - budget).abs()
