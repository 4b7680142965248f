"""Tensors that are mapped from a file, so that a model may be larger than the memory."""

import mmap
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import torch
from torch import Tensor

# Without it, Linux refuses a mapping that may be written if it is larger than the memory.
NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def mapped(file: IO[bytes]) -> Tensor:
    """Its bytes. A write changes only this process's copy of a page."""
    pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | NO_RESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def stacked(parts: Iterable[Tensor], scratch: Path) -> Tensor:
    """Like `torch.stack`, one part at a time, into a nameless file in the folder `scratch`."""
    with TemporaryFile(dir=scratch) as file:
        for part in parts:
            file.write(part.reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        return mapped(file).view(part.dtype).view(-1, *part.shape)
