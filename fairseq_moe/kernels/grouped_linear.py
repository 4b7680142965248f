"""Linear maps with a weight matrix for each group of rows."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_moe.kernels.dtypes import autocasting, operands
from fairseq_moe.kernels.grouped_backends import BACKENDS, group_ends
from fairseq_moe.kernels.grouped_loop import product_by_sizes
from fairseq_moe.kernels.linear import linear
from fairseq_moe.kernels.permute import Permutation


def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
    """(N, in), (E, out, in), (E, out) -> (N, out), on the loop.

    Group e is the next `sizes[e]` rows. Rows after the last group come out as zeros.
    """
    if len(sizes) == 1 and sizes[0] == rows.size(0):
        return linear(rows, weight.squeeze(0), bias.squeeze(0))
    if not torch.is_grad_enabled() and rows.dtype is weight.dtype and not autocasting(rows.device):
        return product_by_sizes(rows, weight.mT, bias, sizes)
    ends = group_ends(sizes, len(rows), torch.device("cpu"))
    return fused_linear("loop", rows, weight, bias, ends)


def fused_linear(
    backend: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ends: Tensor,
    permutation: Permutation | None = None,
) -> Tensor:
    """Like `grouped_linear`, of `x` or of `permutation.spread(x)`, on one of `BACKENDS`."""
    with operands(x.contiguous(), weight, bias) as cast:
        return _FusedLinear.apply(*cast, ends, backend, permutation)


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        ends: Tensor,
        backend: str,
        permutation: Permutation | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        ctx.backend, ctx.permutation = backend, permutation
        ctx.index = None if permutation is None else permutation.token_of_row
        return BACKENDS[backend].product(x, ctx.index, weight.mT, bias, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        backend, grad = BACKENDS[ctx.backend], grad.contiguous()
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = backend.product(grad, None, weight, None, ends)
            grad_x = grad_x if ctx.permutation is None else ctx.permutation.sum_by_token(grad_x)
        if any(ctx.needs_input_grad[1:3]):
            grad_weight, grad_bias = backend.gradients(grad, x, ctx.index, ends)
        return grad_x, grad_weight, grad_bias, None, None, None
