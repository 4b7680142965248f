"""Small copies from the host."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def on_device(values: ArrayLike, device: torch.device) -> Tensor:
    """A plain `.to` would first wait for all of a GPU's queued work."""
    return torch.as_tensor(values, device="cpu").to(device, non_blocking=True)
