"""Host memory for a model that runs on the CPU."""

import ctypes
import math
import mmap
import platform
from contextlib import suppress

import torch
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as torch does on a GPU.

    By default it returns each to the system, and every update faults its gradients in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)


def zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """On a CPU they lie in huge pages, which are read faster and provided when first written."""
    if not like.is_cpu or not math.prod(shape):
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)
