"""Runs a list of kernel calls in order, with each call's loop shared among threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fairseq_moe.kernels.native.kernel import Ints1, Ints2, Kernel, helper
from fairseq_moe.kernels.native.vectors import I64

WORTH_WAKING = 2**26  # The work in a program, for each helper.
SPINS = 2000  # Before a waiting thread offers its core, in case the one it waits for has none.

_HELPERS = ThreadPoolExecutor(1024, "fairseq-moe-helper")  # It starts only those that it needs.
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


class Call(NamedTuple):
    kernel: Kernel
    arguments: np.ndarray
    count: int  # type: ignore[assignment]
    """The length of its loop."""
    work: int
    """Roughly in multiply-adds."""
    parts: int


class Program:
    """A thread takes the next task, waits until the calls before it are complete, and runs it.

    So no helper is waited for unless it has a task, and the caller can do all of them.
    """

    def __init__(self, calls: list[Call]) -> None:
        tasks: list[tuple[int, ...]] = []
        for kernel, arguments, count, _, parts in calls:
            where, earlier = (kernel.address, arguments.ctypes.data), len(tasks)
            bounds = [count * part // parts for part in range(parts + 1)]
            tasks += [(*where, *bounds[part : part + 2], earlier) for part in range(parts)]
        self._calls, self._tasks = calls, np.array(tasks, np.int64)
        work = sum(call.work for call in calls)
        self._helpers = min(max(call.parts for call in calls) - 1, work // WORTH_WAKING)
        self._described = self._tasks.ctypes.data, *self._tasks.shape

    def __call__(self, times: int = 1) -> None:
        # The arguments of `_work`, then its counters. A late helper must not meet a later run's.
        block = np.array([*self._described, times, 0, 2, 0, 0], np.int64)
        address = block.ctypes.data
        block[4] = address + 6 * block.itemsize
        for _ in range(self._helpers):
            with suppress(RuntimeError):  # There are none once the main thread has ended.
                _HELPERS.submit(self._help, block)
        _work.run(address, 0, times * len(self._tasks))

    def _help(self, block: np.ndarray) -> None:
        _work.run(block.ctypes.data, 0, 0)


@Kernel
def _work(start: int, stop: int, tasks: Ints2, times: int, counters: Ints1) -> None:
    """`counters` are of the tasks taken and done. It returns once `stop` are done."""
    taken, done = counters.ctypes.data, counters[1:].ctypes.data
    ticket = _increment(taken)
    while ticket < times * len(tasks):
        task = ticket % len(tasks)
        _wait(done, ticket - task + tasks[task, 4])
        _call(tasks[task, 0], tasks[task, 1], tasks[task, 2], tasks[task, 3])
        _increment(done)
        ticket = _increment(taken)
    _wait(done, stop)


@helper
def _wait(counter: int, least: int) -> None:
    spins = 0
    while _read(counter) < least:
        spins += 1
        if spins > SPINS:
            _sched_yield()


@intrinsic
def _increment(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = builder.inttoptr(values[0], I64.as_pointer())
        return builder.atomic_rmw("add", counter, I64(1), "acq_rel")

    return types.int64(address), generate


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)

    return types.int64(address), generate


@intrinsic
def _call(_: Any, address: Any, arguments: Any, start: Any, stop: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * 3)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(address, arguments, start, stop), generate
