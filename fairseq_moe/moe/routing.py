"""The record of one routing decision. Dispatch, losses and statistics all read it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Routing:
    """Covers real tokens only. Its floats are fp32, whatever the model's precision."""

    logits: Tensor
    """(T, E)"""
    probabilities: Tensor
    """(T, E)"""
    choices: Tensor
    """(T, K) The experts that the router chose, best first."""
    assignments: Tensor
    """(T, K) As `choices`, but E where a choice was dropped."""
    weights: Tensor
    """(T, K) The share of each choice in the token's output; 0 where it was dropped."""

    @property
    def token_count(self) -> int:
        return self.logits.size(0)

    @property
    def expert_count(self) -> int:
        return self.logits.size(1)


def count_by_expert(experts: Tensor, expert_count: int) -> Tensor:
    """How often each expert is named, as (E) int64. Dropped choices are not counted."""
    # Unlike bincount, this does not wait for a GPU.
    experts = experts.flatten()
    counts = experts.new_zeros(expert_count + 1).scatter_add_(0, experts, torch.ones_like(experts))
    return counts[:expert_count]
