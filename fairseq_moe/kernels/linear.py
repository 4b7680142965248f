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
        ctx.has_bias = bias is not None
        return rounded_product(x, weight.T, bias).detach()  # A view would forbid in-place changes.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        wide = widened(grad.contiguous())
        grad_bias = wide.sum(0).to(x.dtype) if ctx.has_bias else None
        return rounded_product(wide, weight), rounded_product(wide.T, x), grad_bias
