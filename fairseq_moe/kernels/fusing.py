"""Lets a fused kernel, its *twin*, stand in for a function, which stays its oracle."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable)


class _OfThisThread(threading.local):
    twins: Any = None


_THREAD = _OfThisThread()


@contextmanager
def fusing(package: str) -> Iterator[None]:
    """Meanwhile, this thread uses the twins in `native`, for a CPU, or in `gpu`."""
    before, _THREAD.twins = _THREAD.twins, import_module(f"fairseq_moe.kernels.{package}")
    try:
        yield
    finally:
        _THREAD.twins = before


def twins() -> Any:
    """Their package, while a compiled search runs."""
    return None if torch.compiler.is_compiling() else _THREAD.twins


def fusable(function: Function) -> Function:
    """Its twin has the same name and arguments."""
    name = function.__name__

    @wraps(function)
    def either(*arguments: Any) -> Any:
        return (function if (fused := twins()) is None else getattr(fused, name))(*arguments)

    return cast(Function, either)
