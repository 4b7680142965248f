"""Linear maps, with one weight matrix or with one for each group of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.precision import autocast, common_dtype, no_autocast, widened


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., in), (out, in), (out) -> (..., out)"""
    operands = [autocast(t) for t in (x, weight, bias) if t is not None]
    dtype = common_dtype(*operands)
    with no_autocast(x.device):
        return F.linear(*map(widened, operands)).to(dtype)


def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
    """(N, in), (E, out, in), (E, out) -> (N, out)

    Group e is the next `sizes[e]` rows. Rows after the last group come out as zeros.
    """
    *groups, tail = rows.split([*sizes, len(rows) - sum(sizes)])
    outputs = list(map(linear, groups, weight.unbind(), bias.unbind()))
    return torch.cat([*outputs, outputs[0].new_zeros(len(tail), weight.size(1))])
