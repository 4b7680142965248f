"""`torch.arange` with no operation on the device, once it has been asked for as many."""

from functools import cache

import torch
from torch import Tensor


def counting(length: int, device: torch.device, step: int = 1) -> Tensor:
    """0, step, 2 step and so on. The result is shared, so never write to it."""
    if torch.compiler.is_compiling():
        return torch.arange(0, length * step, step, device=device)
    return _numbers(1 << length.bit_length(), device, step)[:length]


@cache
def _numbers(length: int, device: torch.device, step: int) -> Tensor:
    with torch.inference_mode(False):  # Training may follow.
        return torch.arange(0, length * step, step, device=device)
