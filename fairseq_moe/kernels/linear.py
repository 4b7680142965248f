"""A linear map, on the best kernels for its shape and dtype."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_moe.kernels.dtypes import operands, widened
from fairseq_moe.kernels.product import is_plain, rounded_product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., in), (out, in), (out) -> (..., out)"""
    if is_plain(x, weight):
        return F.linear(x, weight, bias)
    if x.dim() != 2:
        return linear(x.reshape(-1, x.size(-1)), weight, bias).view(*x.shape[:-1], len(weight))
    with operands(x, weight, bias) as cast:
        return _Linear.apply(*cast)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return rounded_product(x, weight.T, bias).detach()  # A view would forbid in-place changes.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wide = ctx.saved_tensors, widened(grad.contiguous())
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            rounded_product(wide, weight) if of_x else None,
            rounded_product(wide.T, x) if of_weight else None,
            wide.sum(0).to(x.dtype) if of_bias else None,
        )
