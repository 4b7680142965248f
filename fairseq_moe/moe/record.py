"""The record of one routing decision. Dispatch, losses and statistics all read it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Hints:
    """What some routers need to know about the real tokens, beside their vectors."""

    ids: Tensor | None = None
    """(T) Their places in the dictionary."""
    sentences: Tensor | None = None
    """(T) The sentence of each, in ascending order."""
    summaries: Tensor | None = None
    """(B, D) What the router reads for a whole sentence, in place of its tokens."""

    def need(self, name: str) -> Tensor:
        if (value := getattr(self, name)) is None:
            raise ValueError(f"this router needs hints=Hints({name}=...)")
        return value


@dataclass(frozen=True)
class Routing:
    """Covers real tokens only. Its floats are fp32, whatever the model's precision."""

    logits: Tensor
    """(T, E)"""
    probabilities: Tensor
    """(T, E)"""
    choices: Tensor
    """(T, K) The experts that the router chose, best first; E where it chose fewer than K."""
    assignments: Tensor
    """(T, K) As `choices`, but E where a choice was dropped."""
    weights: Tensor
    """(T, K) The share of each choice in the token's output; 0 where it was dropped."""
    share: Tensor | None = None
    """(E) The experts' shares for the balancing loss, if not those of `choices`."""
    chance: Tensor | None = None
    """(T, E) The chance of being chosen under new noise, for the load-importance loss."""
    gate: Tensor | None = None
    """(T) CMR's weight on the experts."""

    @property
    def token_count(self) -> int:
        return self.logits.size(0)

    @property
    def expert_count(self) -> int:
        return self.logits.size(1)

    def loads(self) -> Tensor:
        """(2, E) How often each expert was chosen at all, and how often first."""
        chosen = self.choices, self.choices[:, 0]
        return torch.stack([count_by_expert(experts, self.expert_count) for experts in chosen])


def count_by_expert(experts: Tensor, expert_count: int) -> Tensor:
    """How often each expert is named, as (E) int64. Dropped choices are not counted."""
    # Unlike bincount, this does not wait for a GPU.
    experts = experts.flatten()
    counts = experts.new_zeros(expert_count + 1).scatter_add_(0, experts, torch.ones_like(experts))
    return counts[:expert_count]


def share_of(experts: Tensor, expert_count: int) -> Tensor:
    """(T) -> (E) fp32"""
    return count_by_expert(experts, expert_count).float() / max(len(experts), 1)
