"""Scales rows to sum to 1, in fewer operations than autograd would derive."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def normalised(rows: Tensor) -> Tensor:
    """(T, K) of no negative numbers -> (T, K). A row of zeros stays."""
    return _Normalise.apply(rows)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        totals = rows.sum(-1, keepdim=True).clamp_min_(1e-20)
        shares = rows / totals
        ctx.save_for_backward(shares, totals)
        return shares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        shares, totals = ctx.saved_tensors
        return (grad - (grad * shares).sum(-1, keepdim=True)).div_(totals)
