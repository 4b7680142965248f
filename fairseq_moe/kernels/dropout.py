"""Dropout, with an optional residual connection."""

import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 2**16


def dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """`residual + dropout(x)`. A CPU rounds the rate to a multiple of 1 / 65,536."""
    dropped = round(rate * LEVELS)
    if not x.is_cpu or not 0 < dropped < LEVELS:
        x = F.dropout(x, rate) if rate else x
        return x if residual is None else residual + x
    # torch's CPU generator is serial and would spend a whole draw on each element.
    draws = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: x.numel()].view(x.shape)
    keep = torch.ge(levels, dropped - LEVELS // 2, out=x.new_empty(x.shape))
    scale = LEVELS / (LEVELS - dropped)
    return torch.addcmul(x.new_zeros(()) if residual is None else residual, x, keep, value=scale)
