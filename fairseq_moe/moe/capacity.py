"""Limits how many tokens an expert takes in training."""

import math

import torch
from torch import Tensor


def queue_positions(experts: Tensor) -> Tensor:
    """For each entry of (..., N), how many earlier entries of its row name the same expert."""
    ordered, order = experts.sort(dim=-1, stable=True)
    rank = torch.arange(experts.size(-1), device=experts.device)
    return torch.empty_like(order).scatter_(-1, order, rank - torch.searchsorted(ordered, ordered))


def drop_overflow(choices: Tensor, expert_count: int, capacity_factor: float) -> Tensor:
    """(T, K) choices, with E in place of each one that finds its expert full.

    Every first choice queues before any second choice, and earlier tokens before later ones.
    """
    capacity = math.ceil(capacity_factor * choices.numel() / expert_count)
    positions = queue_positions(choices.T.flatten()).view(choices.T.shape).T
    return choices.masked_fill(positions >= capacity, expert_count)
