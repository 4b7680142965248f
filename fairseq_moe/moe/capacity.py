"""Drops choices in training: at random, or when an expert is full."""

import math

import torch
from torch import Tensor

from fairseq_moe.moe.config import MoEConfig


def queue_positions(experts: Tensor) -> Tensor:
    """For each entry of (..., N), how many earlier entries of its row name the same expert."""
    ordered, order = experts.contiguous().sort(dim=-1, stable=True)
    rank = torch.arange(experts.size(-1), device=experts.device)
    return torch.empty_like(order).scatter_(-1, order, rank - torch.searchsorted(ordered, ordered))


def drop_choices(choices: Tensor, weights: Tensor, confidence: Tensor, config: MoEConfig) -> Tensor:
    """(T, K) choices, with E in place of each one that training drops. `confidence` is (T)."""
    if config.second_expert_policy == "random":
        skipped = 2 * weights[:, 1] <= torch.rand_like(confidence)
        choices = torch.stack(
            (choices[:, 0], choices[:, 1].masked_fill(skipped, config.expert_count)), 1
        )
    if not config.capacity_factor:
        return choices
    if not config.batch_prioritized_routing:
        return _drop_overflow(choices, config)
    order = confidence.argsort(descending=True, stable=True)
    return choices.index_copy(0, order, _drop_overflow(choices[order], config))


def _drop_overflow(choices: Tensor, config: MoEConfig) -> Tensor:
    """Every first choice queues before any second choice, and earlier tokens before later ones."""
    capacity = math.ceil(config.capacity_factor * choices.numel() / config.expert_count)
    positions = queue_positions(choices.T.flatten()).view(choices.T.shape).T
    return choices.masked_fill(positions >= capacity, config.expert_count)
