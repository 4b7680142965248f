"""One matrix product, on the best kernel for its shape. It records no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels import hardware

# Multiply-adds. Below the first, oneDNN's call overhead outweighs its speed. Above the second,
# building a kernel for a new shape costs less than rounding the shape up.
SMALL, LARGE = 2**21, 2**30
VOCABULARY_SIZED = 4096


def product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """(M, K) @ (K, N) + (N). One of M and K counts tokens: K if `left` is a transposed view."""
    if not _suits_onednn(left, right):
        if bias is None:
            return torch.mm(left, right, out=out)
        return torch.addmm(bias, left, right, out=out)

    rows = len(left)
    if left.numel() * right.size(1) < LARGE:
        if left.is_contiguous():
            left = _rounded_up(left)
        else:
            left, right = _rounded_up(left.T).T, _rounded_up(right)
    if left.dtype == torch.float32:
        result = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")[:rows]
    else:
        result = F.linear(left, right.T, bias)[:rows]
    return result if out is None else out.copy_(result)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (left.is_cpu and hardware.ONEDNN) or left.numel() * right.size(1) < SMALL:
        return False
    if left.dtype != torch.float32:
        return left.dtype == torch.bfloat16
    if max(right.shape) >= VOCABULARY_SIZED and min(right.shape) < max(right.shape) // 8:
        return left.is_contiguous() or right.size(1) >= VOCABULARY_SIZED
    # oneDNN copies a transposed left operand, which only a wide result repays.
    return hardware.ONEDNN_BEATS_BLAS and (left.is_contiguous() or right.size(1) >= 512)


def _rounded_up(rows: Tensor) -> Tensor:
    """oneDNN builds a kernel for each shape, so add zero rows to reach one of a few sizes."""
    step = max(8, 1 << max(0, len(rows).bit_length() - 4))
    missing = -len(rows) % step
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows
