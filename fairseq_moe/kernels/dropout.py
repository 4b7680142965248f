"""Dropout, with an optional residual connection."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.operators import operator

LEVELS = 2**16


def dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """`residual + dropout(x)`. A CPU rounds the rate to a multiple of 1 / 65,536."""
    dropped = round(rate * LEVELS)
    if not x.is_cpu or not 0 < dropped < LEVELS:
        x = F.dropout(x, rate) if rate else x
        return x if residual is None else residual + x
    if torch.compiler.is_compiling():
        keep = _random_levels(x.detach()) >= dropped - LEVELS // 2
    else:
        keep = torch.ge(_random_levels(x), dropped - LEVELS // 2, out=x.new_empty(x.shape))
    scale = LEVELS / (LEVELS - dropped)
    return torch.addcmul(x.new_zeros(()) if residual is None else residual, x, keep, value=scale)


def _draw_levels(like: Tensor) -> Tensor:
    """int16, from torch's seed. torch's own generator takes twice as long for these bits."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    bits = np.random.SFC64(seed).random_raw((like.numel() + 3) // 4)
    return torch.from_numpy(bits.view(np.int16)[: like.numel()].reshape(like.shape))


_random_levels = operator(
    "random_levels(Tensor like) -> Tensor",
    _draw_levels,
    lambda like: like.new_empty(like.shape, dtype=torch.int16),
    random=True,
)
