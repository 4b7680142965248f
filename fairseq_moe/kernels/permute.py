"""Copies tokens into expert order and back. Both directions, and both gradients, only gather."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_moe.kernels.counting import counting


class Permutation(NamedTuple):
    """The order that brings the (T, K) choices of each expert together, in N rows."""

    experts: Tensor
    """(N) Of each row, ascending."""
    choice_of_row: Tensor
    """(N) Places among the T K choices."""
    token_of_row: Tensor
    """(N)"""
    row_of_choice: Tensor
    """(T, K)"""

    @classmethod
    def sorting(cls, experts: Tensor, kept: int | None = None) -> "Permutation":
        """Dropped choices sort last. Given the number that are `kept`, they share one row."""
        ordered, order = experts.flatten().sort(stable=True)
        rows = torch.empty_like(order).scatter_(0, order, counting(len(order), order.device))
        if kept is not None:
            ordered, order, rows = ordered[: kept + 1], order[: kept + 1], rows.clamp_max_(kept)
        return cls(ordered, order, order // experts.size(1), rows.view(experts.shape))

    def ends(self, expert_count: int) -> Tensor:
        """(E + 1) The row after each expert's last, and then N."""
        experts = counting(expert_count + 1, self.experts.device)
        return torch.searchsorted(self.experts, experts, out_int32=True, right=True)

    def spread(self, tokens: Tensor) -> Tensor:
        """(T, D) -> (N, D)"""
        return _Spread.apply(tokens, self)

    def sum_by_token(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """(N, D), (T, K) -> (T, D), with no gradient. Unweighted, it is the gradient of `spread`."""
        tokens, choices = self.row_of_choice.shape
        return F.embedding_bag(
            self.row_of_choice.flatten(),
            rows.detach(),
            counting(tokens, rows.device, choices),
            mode="sum",
            per_sample_weights=None if weights is None else weights.flatten(),
        )

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """(N, D), (T, K) -> (T, D): the weighted sum of each token's rows."""
        return _Combine.apply(rows, weights, self)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return tokens.index_select(0, permutation.token_of_row)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.permutation.sum_by_token(grad), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation, ctx.weight_dtype = permutation, weights.dtype
        shares = weights.detach().to(rows.dtype)
        ctx.save_for_backward(rows, shares)
        return permutation.sum_by_token(rows, shares)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, shares = ctx.saved_tensors
        _, choice_of_row, token_of_row, row_of_choice = ctx.permutation
        grad_rows = grad.index_select(0, token_of_row)
        grad_weights = (grad_rows * rows).sum(1, dtype=ctx.weight_dtype)[row_of_choice]
        return grad_rows.mul_(shares.flatten()[choice_of_row, None]), grad_weights, None
