"""Runs a step of fixed shapes as one launch: a CUDA graph on a GPU, and a tape on a CPU."""

import logging
from collections.abc import Callable
from functools import partial
from importlib import import_module
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fairseq_moe.errors import in_one_line
from fairseq_moe.kernels.fusing import fusing

Step = Callable[[], None]
Replay = Callable[[int], None]
"""It takes that many steps."""

HOST_READS = {"item", "tolist", "numpy", "nonzero", "unique", "bincount", "masked_select"}
HOST_READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "repeat_interleave"}

TOLERANCE = 0.1  # Of the norm. It finds a broken kernel, and the tests find a subtler fault.
_ONE_CAPTURE = Lock()  # A capture begins by waiting for the device, which would end another.

logger = logging.getLogger(__name__)


class _Watching(TorchFunctionMode):
    """For a value or a shape that depends on a tensor's contents, which a replay would freeze."""

    saw_a_read = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            self.saw_a_read |= any(getattr(each, "dtype", None) is torch.bool for each in index)
        self.saw_a_read |= name in HOST_READS or (name == "where" and len(args) == 1 and not kwargs)
        return function(*args, **kwargs or {})


class Captured:
    """Captures a step when it first runs, and replays it from then on."""

    def __init__(self, capture: Callable[[Step], Replay | None] | None) -> None:
        self._capture = capture
        self.replay: Replay | None = None

    def __call__(self, step: Step, times: int) -> None:
        if self._capture is not None:
            self.replay, self._capture, times = self._capture(step), None, times - 1
        (self.replay or partial(_repeat, step))(times)


def _repeat(step: Step, times: int) -> None:
    for _ in range(times):
        step()


def as_tape(step: Step, idle: Tensor) -> Replay | None:
    """Take one step, and return what takes the next ones, if anything can."""
    with _Watching() as watching:
        tape = import_module("fairseq_moe.kernels.native.tape").Tape(step, idle)
    return None if watching.saw_a_read else tape


def as_graph(step: Step, state: list[Tensor], fuses: bool = False) -> Replay | None:
    """Like `as_tape`. The graph, on the twins if it `fuses`, must change `state` as `step` does.

    A step may write to other tensors too, if it would write the same again.
    """
    before = [tensor.clone() for tensor in state]
    step()  # A kernel's check on its first use may read, so this run is not watched.
    expected = [tensor.clone() for tensor in state]

    def from_the_start(run: Step) -> None:
        torch._foreach_copy_(state, before)
        run()

    ways = {"fusing": fusing("gpu")(step)} if fuses else {}
    for name, way in (ways | {"a CUDA graph": step}).items():
        try:
            with torch.cuda.device_of(state[0]):  # Triton and graphs use the current device.
                with _Watching() as watching:
                    from_the_start(way)
                if watching.saw_a_read:
                    continue
                torch._foreach_copy_(state, before)
                from_the_start(replay := _graph_of(way))
            if all(map(_agree, state, expected)):
                return partial(_repeat, replay)
            cause = "it disagrees with the plain step"
        except Exception as error:  # A compiler or a driver can raise anything.
            cause = in_one_line(error)
        finally:
            torch._foreach_copy_(state, expected)
        logger.warning("decoding does without %s, which fails here (%s)", name, cause)
    return None


def _graph_of(step: Step) -> Step:
    with _ONE_CAPTURE:
        graph, stream, main = (
            torch.cuda.CUDAGraph(),
            torch.cuda.Stream(),
            torch.cuda.current_stream(),
        )
        stream.wait_stream(main)
        try:
            with torch.cuda.stream(stream):  # A failed capture would leave this stream current.
                step()  # Libraries set themselves up for each stream, which a capture forbids.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    step()
        finally:
            main.wait_stream(stream)
    return graph.replay


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """On the whole, since other rounding may change a near tie among words or experts."""
    if not expected.is_floating_point():
        return True
    counted = expected.isfinite()
    error, size = (
        each.where(counted, 0).norm(dtype=torch.float32) for each in (actual - expected, expected)
    )
    return bool(error <= TOLERANCE * size + 1e-3)
