"""Makes a function a torch operator, which `torch.compile` calls without looking inside."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

_LIBRARY = torch.library.Library("fairseq_moe", "DEF")


def operator(schema: str, function: Callable, shapes: Callable, random: bool = False) -> Any:
    """`shapes` takes the same arguments, and returns empty results.

    `torch.library.custom_op` would import the compiler on first use, which takes seconds.
    """
    name = _LIBRARY.define(schema, tags=[torch.Tag.nondeterministic_seeded] if random else [])
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fairseq_moe::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.fairseq_moe, name).default


def launcher(module: str, name: str) -> Callable:
    """Calls a function of a module of this package, which is imported on first use."""

    def launch(*arguments: Any) -> Any:
        function = getattr(import_module(f"fairseq_moe.kernels.{module}"), name)
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device.
            return function(*arguments)

    return launch
