"""Linear maps, with one weight matrix or with one for each group of rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_moe.kernels.dtypes import autocasting, operands, widened
from fairseq_moe.kernels.product import is_plain, product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., in), (out, in), (out) -> (..., out)"""
    if is_plain(x, weight):
        return F.linear(x, weight, bias)
    with operands(x.reshape(-1, x.size(-1)), weight, bias) as cast:
        return _Linear.apply(*cast).view(*x.shape[:-1], len(weight))


def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
    """(N, in), (E, out, in), (E, out) -> (N, out)

    Group e is the next `sizes[e]` rows. Rows after the last group come out as zeros.
    """
    if not torch.is_grad_enabled() and rows.dtype is weight.dtype and not autocasting(rows.device):
        return _grouped_forward(rows, weight, bias, sizes)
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


def _split(rows: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """Each group's rows, then those left over."""
    return rows.split_with_sizes([*sizes, len(rows) - sum(sizes)])


def _grouped_forward(rows: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
    output = rows.new_empty(rows.size(0), weight.size(1))
    inputs, outputs = _split(rows, sizes), _split(output, sizes)
    outputs[-1].zero_()
    plain, transposed = is_plain(rows, weight), weight.mT
    for index, size in enumerate(sizes):
        if size and plain:  # A decoding step is short enough to feel each Python call.
            torch.addmm(bias[index], inputs[index], transposed[index], out=outputs[index])
        elif size:
            _forward(inputs[index], weight[index], bias[index], outputs[index])
    return output


class _GroupedLinear(torch.autograd.Function):
    """Writes each group's results in place, where autograd would split, join and stack them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.sizes = sizes
        return _grouped_forward(rows, weight, bias, sizes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        rows, weight = ctx.saved_tensors
        grad_rows, grad_weight = rows.new_empty(rows.shape), weight.new_empty(weight.shape)
        grad_bias = weight.new_zeros(weight.shape[:2])
        grads, inputs, outputs = (_split(tensor, ctx.sizes) for tensor in (grad, rows, grad_rows))
        outputs[-1].zero_()
        for index, (matrix, grad_matrix) in enumerate(zip(weight, grad_weight, strict=True)):
            if ctx.sizes[index]:
                *_, grad_bias[index] = _backward(
                    grads[index], inputs[index], matrix, outputs[index], grad_matrix
                )
            else:
                grad_matrix.zero_()
        return grad_rows, grad_weight, grad_bias, None
