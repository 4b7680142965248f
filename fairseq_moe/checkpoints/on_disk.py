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


class Spool:
    """Like `torch.cat`, one part at a time, into a nameless file in the folder `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._file = TemporaryFile(dir=scratch)  # noqa: SIM115

    def add(self, part: Tensor) -> None:
        self._dtype, self._row_shape = part.dtype, part.shape[1:]
        self._file.write(part.cpu().reshape(-1).view(torch.uint8).numpy().data)

    def joined(self) -> Tensor:
        """Call it once, after the last part."""
        with self._file as file:
            file.flush()
            return mapped(file).view(self._dtype).view(-1, *self._row_shape)


def stacked(parts: Iterable[Tensor], scratch: Path) -> Tensor:
    """Like `torch.stack`, through a `Spool`."""
    spool = Spool(scratch)
    for part in parts:
        spool.add(part[None])
    return spool.joined()
