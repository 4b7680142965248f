"""Linear maps, with one weight matrix or with one for each group of rows."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_moe.kernels.precision import operands, widened
from fairseq_moe.kernels.product import product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., in), (out, in), (out) -> (..., out)"""
    if not x.is_cpu:
        return F.linear(x, weight, bias)
    with operands(x.reshape(-1, x.size(-1)), weight, bias) as cast:
        return _Linear.apply(*cast).view(*x.shape[:-1], len(weight))


def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
    """(N, in), (E, out, in), (E, out) -> (N, out)

    Group e is the next `sizes[e]` rows. Rows after the last group come out as zeros.
    """
    with operands(rows, weight, bias) as cast:
        return _GroupedLinear.apply(*cast, sizes)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    return _rounded(
        x.dtype, widened(x), widened(weight).T, None if bias is None else widened(bias), out
    )


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    x_out: Tensor | None = None,
    weight_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = widened(grad.contiguous())
    return (
        _rounded(x.dtype, wide, widened(weight), None, x_out),
        _rounded(x.dtype, wide.T, widened(x), None, weight_out),
        wide.sum(0).to(x.dtype),
    )


def _rounded(
    dtype: torch.dtype, left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    if left.dtype == dtype:
        return product(left, right, bias, out)
    result = product(left, right, bias)
    return result.to(dtype) if out is None else out.copy_(result)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, bias).detach()  # A view would forbid in-place changes.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        grad_x, grad_weight, grad_bias = _backward(grad, *ctx.saved_tensors)
        return grad_x, grad_weight, grad_bias if ctx.needs_input_grad[2] else None


def _groups(sizes: list[int]) -> Iterator[tuple[int, slice]]:
    """The groups that have rows, and where those lie."""
    for index, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        if size:
            yield index, slice(end - size, end)


class _GroupedLinear(torch.autograd.Function):
    """Writes each group's results in place, where autograd would split, join and stack them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.sizes = sizes
        output = rows.new_empty(len(rows), weight.size(1))
        output[sum(sizes) :] = 0
        for index, group in _groups(sizes):
            _forward(rows[group], weight[index], bias[index], output[group])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        rows, weight = ctx.saved_tensors
        grad_rows, grad_weight = rows.new_empty(rows.shape), weight.new_empty(weight.shape)
        grad_bias = weight.new_zeros(weight.shape[:2])
        grad_rows[sum(ctx.sizes) :] = 0
        for index, size in enumerate(ctx.sizes):
            if not size:
                grad_weight[index] = 0
        for index, group in _groups(ctx.sizes):
            *_, grad_bias[index] = _backward(
                grad[group], rows[group], weight[index], grad_rows[group], grad_weight[index]
            )
        return grad_rows, grad_weight, grad_bias, None
