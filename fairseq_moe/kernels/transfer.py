"""Small copies from the host."""

from functools import cache

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def on_device(values: ArrayLike, device: torch.device) -> Tensor:
    """A plain `.to` would first wait for all of a GPU's queued work."""
    return torch.as_tensor(values, device="cpu").to(device, non_blocking=True)


@cache
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """A CUDA graph cannot hold a copy from the host. The result is shared, so never write to it."""
    with torch.inference_mode(False):  # Training may follow.
        return on_device(values, device)
