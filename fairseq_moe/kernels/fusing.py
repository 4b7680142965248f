"""Lets a Numba kernel of `native/` stand in for a function, which stays its oracle."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable)


class _OfThisThread(threading.local):
    twins: Any = None
    """The package `native` while a compiled search runs on a CPU."""


THREAD = _OfThisThread()


def twins() -> Any:
    return None if torch.compiler.is_compiling() else THREAD.twins


def fusable(function: Function) -> Function:
    """Its twin has the same name and arguments."""
    name = function.__name__

    @wraps(function)
    def either(*arguments: Any) -> Any:
        return (function if (native := twins()) is None else getattr(native, name))(*arguments)

    return cast(Function, either)
