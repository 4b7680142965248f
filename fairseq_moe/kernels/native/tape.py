"""Records one run of a step, to replay it without the Python around it: a CUDA graph for a CPU.

Kernels are replayed by machine code, and torch's other operations one by one.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_moe.kernels.native import launching
from fairseq_moe.kernels.native.launching import CURRENT
from fairseq_moe.kernels.native.rows import linear_mix, look_up
from fairseq_moe.kernels.native.team import Call, Program
from fairseq_moe.kernels.native.tile import CACHE_LINE

aten = torch.ops.aten


class _Entry(NamedTuple):
    action: Call | Callable[[], object]
    reads: set[int]
    """Like `makes`, the addresses of storages."""
    makes: set[int] | None = None
    """None if it may write to its arguments."""


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _recompute(operation: Callable[[], Any], results: list[Tensor]) -> None:
    fresh = operation()
    for result, value in zip(results, [fresh] if len(results) == 1 else fresh, strict=True):
        result.copy_(value)


class Tape(TorchDispatchMode):
    """The step must leave its results in tensors that outlive it, and read no values itself."""

    def __init__(self, step: Callable[[], None], idle: Tensor) -> None:
        """It runs the step once. Kernels skip the rows that are `idle` when they are replayed."""
        super().__init__()
        self._idle = idle
        self._entries: list[_Entry] = []
        self._kept: list[Tensor] = []
        self._blocks: dict[int, np.ndarray] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        before, CURRENT.idle, CURRENT.tape = CURRENT.idle, idle, self
        try:
            with self:
                step()
        finally:
            CURRENT.idle, CURRENT.tape = before, None
        self._actions: list[Any] = []
        for is_kernel, run in groupby(self._needed(), lambda action: isinstance(action, Call)):
            actions = list(run)
            self._actions += [Program(actions)] if is_kernel else actions

    def __call__(self, times: int = 1) -> None:
        """Once all rows are idle, a run has nothing to do."""
        if len(self._actions) == 1 and isinstance(self._actions[0], Program):
            self._actions[0](times)
            return
        for run in range(times):
            if run and self._idle.all():
                break
            for action in self._actions:
                action()

    def _needed(self) -> list[Any]:
        actions, read = [], set[int]()
        for action, reads, makes in reversed(self._entries):
            if makes is None or makes & read:
                actions.append(action)
                read |= reads
        return actions[::-1]

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that the step has let go of is used again, and so stays in the cache."""
        size = math.prod(shape) * dtype.itemsize
        if not self._free[size]:
            memory = np.zeros(size + CACHE_LINE, np.uint8)
            block = memory[-memory.ctypes.data % CACHE_LINE :][:size]
            self._blocks[block.ctypes.data] = block
            self._free[size].append(block.ctypes.data)
        address = self._free[size].pop()
        loan = self._blocks[address].view()
        weakref.finalize(loan, self._free[size].append, address)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def add(self, call: Call, arguments: tuple) -> None:
        tensors = _tensors(arguments)
        self._kept += [tensor for tensor in tensors if _address(tensor) not in self._blocks]
        self._entries.append(_Entry(call, set(map(_address, tensors))))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip it, torch would import it, which takes a second.

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and (result := self._as_kernel(function, *args)) is not None:
            return result
        operation = partial(function, *args, **kwargs or {})
        result = operation()
        reads, results = (
            set(map(_address, _tensors((*args, *(kwargs or {}).values())))),
            _tensors(result),
        )
        if function._schema.is_mutable:
            self._entries.append(_Entry(operation, reads))
        elif makes := set(map(_address, results)) - reads:  # Else it is a view.
            self._entries.append(_Entry(partial(_recompute, operation, results), reads, makes))
        return result

    def _as_kernel(self, function: Any, x: Any = None, y: Any = None, *_: Any) -> Tensor | None:
        """For the plain operations between kernels. Only a kernel's result has rows to skip."""

        def suits(matrix: Any) -> bool:
            is_matrix = isinstance(matrix, Tensor) and matrix.dim() == 2
            return is_matrix and matrix.dtype is torch.float32 and matrix.is_contiguous()

        if function is aten.embedding.default and suits(x) and y.shape == CURRENT.idle.shape:
            return look_up(x, y)
        if not (suits(x) and _address(x) in self._blocks):
            return None
        if function is aten.relu_.default:
            return linear_mix(x, 1, None, 0, x)
        if function is aten.mul.Tensor and isinstance(y, float):
            return linear_mix(x, y, None, -math.inf, launching.new(*x.shape))
        if function is aten.add.Tensor and suits(y) and x.shape == y.shape:
            return linear_mix(x, 1, y, -math.inf, launching.new(*x.shape))
        return None
