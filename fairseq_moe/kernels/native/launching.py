"""How a twin gets its memory and runs its kernels: at once, and onto a tape if one records."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_moe.kernels.fusing import fusing
from fairseq_moe.kernels.native.kernel import Bools1, Kernel, helper
from fairseq_moe.kernels.native.team import Call, Program

# Roughly in multiply-adds: less than this is not worth another thread.
SHARE = 2**21


class _Launching(threading.local):
    threads = 0
    """Or 0 for as many as torch has."""
    idle = torch.zeros(1, dtype=torch.bool, device="cpu")
    """The rows that kernels skip, whose results are left unset. See `is_idle`."""
    tape: Any = None


CURRENT = _Launching()


@contextmanager
def natively(threads: int) -> Iterator[None]:
    """Meanwhile, this thread's `fusable` functions are their twins."""
    before, CURRENT.threads = CURRENT.threads, threads
    try:
        with fusing("native"):
            yield
    finally:
        CURRENT.threads = before


@helper
def is_idle(idle: Bools1, row: int, rows: int) -> bool:
    """Each flag stands for an equal run of rows."""
    return idle[row if rows == len(idle) else row * len(idle) // rows]


def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    tape = CURRENT.tape
    return torch.empty(shape, dtype=dtype, device="cpu") if tape is None else tape.new(shape, dtype)


def launch(kernel: Kernel, count: int, work: int, *arguments: Any) -> None:
    """Run a kernel's loop from 0 to `count`."""
    parts = max(1, min(CURRENT.threads or torch.get_num_threads(), count, work // SHARE))
    call = Call(kernel, np.array(kernel.encode(arguments), np.int64), count, work, parts)
    if parts == 1:
        kernel.run(call.arguments.ctypes.data, 0, count)
    else:
        Program([call])()
    if CURRENT.tape is not None:
        CURRENT.tape.add(call, arguments)
