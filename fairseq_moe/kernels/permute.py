"""Copies tokens into expert order and back. Both directions, and both gradients, only gather."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class Permutation(NamedTuple):
    token_of_row: Tensor
    """(N)"""
    row_of_choice: Tensor
    """(K, T)"""

    @classmethod
    def sorting(cls, experts: Tensor, kept: int) -> "Permutation":
        """The order that brings the (T, K) choices of each expert together.

        The first `kept` get a row each. The dropped ones sort last, and share one row.
        """
        order = experts.flatten().argsort(stable=True)
        rows = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=order.device)
        )
        return cls(
            order[: kept + 1] // experts.size(1),
            rows.clamp_max_(kept).view(experts.shape).T.contiguous(),
        )

    def spread(self, tokens: Tensor) -> Tensor:
        """(T, D) -> (N, D)"""
        return _Spread.apply(tokens, self)

    def sum_by_token(self, rows: Tensor) -> Tensor:
        """(N, D) -> (T, D): the gradient of `spread`."""
        first, *others = self.row_of_choice
        total = rows.index_select(0, first)
        for chosen in others:
            total += rows.index_select(0, chosen)
        return total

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
        shares = weights.T.to(rows.dtype)
        ctx.save_for_backward(rows, shares)
        total = rows.index_select(0, permutation.row_of_choice[0]).mul_(shares[0, :, None])
        for choice in range(1, len(shares)):
            chosen = rows.index_select(0, permutation.row_of_choice[choice])
            total.addcmul_(chosen, shares[choice, :, None])
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, shares = ctx.saved_tensors
        token_of_row, row_of_choice = ctx.permutation
        grad_rows = grad.index_select(0, token_of_row)
        grad_weights = (grad_rows * rows).sum(1, dtype=ctx.weight_dtype)[row_of_choice].T
        row_shares = shares.new_empty(len(rows)).scatter_(
            0, row_of_choice.flatten(), shares.flatten()
        )
        return grad_rows.mul_(row_shares[:, None]), grad_weights, None
