"""The record of one routing decision. Dispatch, losses and statistics all read it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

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
    padding: Tensor | None = None
    """(T) True for the rows that are no real tokens. Only `MoEConfig.skips_padding` allows it."""

    def need(self, name: str) -> Tensor:
        if (value := getattr(self, name)) is None:
            raise ValueError(f"this router needs hints=Hints({name}=...)")
        return value


@dataclass(frozen=True)
class Routing:
    """Its floats are fp32, whatever the model's precision.

    The records of layers that saw the same tokens can be `stacked`. Each tensor but `padding` then
    has a first axis for the layers, and the losses are sums over it.
    """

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
    padding: Tensor | None = None
    """(T) True for a row that is no token, whatever its weights. None if all rows are real."""

    @classmethod
    def stacked(cls, routings: Sequence["Routing"]) -> "Routing":
        stacks: dict[tuple[int, ...], Tensor] = {}  # Fields are often the same tensors.

        def stack(name: str) -> Tensor | None:
            tensors = [getattr(routing, name) for routing in routings]
            if name == "padding" or tensors[0] is None:
                return tensors[0]
            if (key := tuple(map(id, tensors))) not in stacks:
                stacks[key] = torch.stack(tensors)
            return stacks[key]

        values: Any = {declared.name: stack(declared.name) for declared in fields(cls)}
        return cls(**values)

    @cached_property
    def token_count(self) -> int | Tensor:
        """Of real tokens. With `padding` it stays on the device."""
        rows = self.logits.size(-2)
        return rows if self.padding is None else rows - self.padding.sum()

    @property
    def expert_count(self) -> int:
        return self.logits.size(-1)

    def total(self, values: Tensor) -> Tensor:
        """(..., T, N) -> (..., N): the sum over the real tokens."""
        real = values if self.padding is None else values.masked_fill(self.padding[:, None], 0)
        return real.sum(-2)

    def loads(self) -> tuple[Tensor, Tensor]:
        """(..., E) each: how often an expert was chosen at all, and how often first."""
        by_rank = count_by_expert(self.choices.mT, self.expert_count)
        return by_rank.sum(-2), by_rank[..., 0, :]


def count_by_expert(experts: Tensor, expert_count: int) -> Tensor:
    """(..., N) -> (..., E) int64: how often each expert is named. "No expert" is not counted."""
    # Unlike bincount, this does not wait for a GPU.
    counts = experts.new_zeros(*experts.shape[:-1], expert_count + 1)
    return counts.scatter_add_(-1, experts, torch.ones_like(experts))[..., :expert_count]


def share_of(experts: Tensor, expert_count: int, token_count: int | Tensor) -> Tensor:
    """(..., T) -> (..., E) fp32"""
    divisor = token_count.clamp_min(1) if isinstance(token_count, Tensor) else max(token_count, 1)
    return count_by_expert(experts, expert_count).float() / divisor
