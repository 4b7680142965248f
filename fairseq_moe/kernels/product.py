"""One matrix product, on the best kernel for its shape. It records no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels import hardware
from fairseq_moe.kernels.dtypes import widened
from fairseq_moe.kernels.operators import operator

# Multiply-adds. Below the first, oneDNN's call overhead outweighs its speed. Above the second,
# building a kernel for a new shape costs less than rounding the shape up.
SMALL, LARGE = 2**24, 2**30


def product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """(M, K) @ (K, N) + (N). One of M and K counts tokens: K if `left` is a transposed view."""
    rows, onednn = len(left), _suits_onednn(left, right)
    if onednn and left.numel() * right.size(1) < LARGE:
        if left.is_contiguous():
            left = _rounded_up(left)
        else:
            left, right = _rounded_up(left.T).T, _rounded_up(right)
    direct = out if len(left) == rows else None
    if onednn and left.dtype == torch.float32:
        result = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    elif bias is None:
        result = torch.mm(left, right, out=direct)
    else:
        result = torch.addmm(bias, left, right, out=direct)
    if len(result) > rows:
        result = result[:rows]
    return result if out is None or result is out else out.copy_(result)


def rounded_product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`product` of the `widened` operands, in the dtype of `right`."""
    if torch.compiler.is_compiling():  # The choice of a kernel must not fix the shapes.
        return _rounded_product(left, right, bias)
    wide = widened(left), widened(right), None if bias is None else widened(bias)
    if wide[1] is right:
        return product(*wide, out)
    return product(*wide).to(right.dtype) if out is None else out.copy_(product(*wide))


_rounded_product = operator(
    "rounded_product(Tensor left, Tensor right, Tensor? bias) -> Tensor",
    rounded_product,
    lambda left, right, _: right.new_empty(left.size(0), right.size(1)),
)


def new_product_sum(like: Tensor) -> Tensor:
    """fp32 zeros for `add_product`, in the layout that its kernel writes fastest."""
    if like.is_cpu and like.dtype == torch.float32 and hardware.ONEDNN_BEATS_BLAS:
        return like.new_zeros(like.T.shape).T
    return like.new_zeros(like.shape, dtype=torch.float32)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right"""
    if not total.is_contiguous():
        total.T.add_(product(right.T, left.T))
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.dtype == torch.float16 and "dtype" in torch.ops.aten.mm.overloads():
        # On a GPU. A sum over many rows, with no loss scale yet, can pass fp16's largest number.
        total.add_(torch.mm(left, right, out_dtype=torch.float32))
    else:
        total.add_(product(left, right))


def is_plain(x: Tensor, weight: Tensor) -> bool:
    """Whether torch's own kernels are the best for all three products of a linear map."""
    if not (x.dtype is weight.dtype is torch.float32) or torch.is_autocast_enabled("cpu"):
        return not x.is_cpu
    if not (x.is_cpu and hardware.ONEDNN_BEATS_BLAS):
        return True
    return not torch.compiler.is_compiling() and x.numel() * weight.size(-2) < SMALL


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (left.is_cpu and hardware.ONEDNN):
        return False
    work = left.numel() * right.size(1)
    if left.dtype != torch.float32:  # torch gives bf16 to oneDNN at any size.
        return left.dtype == torch.bfloat16 and work > SMALL // 16
    # oneDNN copies a transposed left operand, which only a wide result repays.
    repaid = left.is_contiguous() or right.size(1) >= 512
    return hardware.ONEDNN_BEATS_BLAS and work >= SMALL and repaid


def rounded_size(rows: int) -> int:
    """oneDNN builds a kernel for each shape, so row counts are rounded up to a few sizes."""
    step = 1 << max(0, rows.bit_length() - 4)
    return rows + -rows % step


def _rounded_up(rows: Tensor) -> Tensor:
    missing = rounded_size(len(rows)) - len(rows)
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows
