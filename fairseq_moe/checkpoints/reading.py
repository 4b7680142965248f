"""Opens a checkpoint as data: nothing in it runs, and it comes out in today's format."""

import ast
import pickle
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from warnings import catch_warnings, simplefilter
from zipfile import is_zipfile

import torch

from fairseq_moe.checkpoints import allow_list, on_disk  # noqa: F401
from fairseq_moe.checkpoints.migrations import State, migrate
from fairseq_moe.checkpoints.precision import widen_int8
from fairseq_moe.errors import InputError, require_file

__all__ = ["State", "read_state", "read_tensors"]

OTHER_SETTING = re.compile(r"\$\{[\w.]+\}")


def read_tensors(path: Path, mapped: bool = True) -> Any:
    """With `weights_only`. Mapped tensors stay on disk until they are used."""
    require_file(path)
    try:
        mapped = mapped and is_zipfile(path)
        if mapped and path.stat().st_size > on_disk.memory_bytes():
            return _read_a_huge_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=mapped)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        raise InputError(
            f"{path} is truncated, is no checkpoint, or holds objects that are unsafe to load."
        ) from error


def _read_a_huge_file(path: Path) -> Any:
    """As `torch.load` does with `weights_only`. Its own mapping fails if it is larger than the memory."""
    with path.open("rb") as file:
        storage = on_disk.mapped(file).untyped_storage()
    archive, safe = torch.PyTorchFileReader(str(path)), torch._weights_only_unpickler
    return torch.serialization._load(
        archive, "cpu", safe, overall_storage=storage, encoding="utf-8"
    )


def read_state(path: Path, mapped: bool = True, widen_experts: bool = True) -> State:
    state = read_tensors(path, mapped)
    if not isinstance(state, dict) or "model" not in state:
        raise InputError(f"{path} is not a fairseq checkpoint.")
    for text in _texts([state.get("cfg"), state.get("args")]):
        # OmegaConf would call a function for "${env:HOME}", also where it has to join the parts.
        if "${" in text and not OTHER_SETTING.fullmatch(text):
            raise InputError(f"{path} has the setting {text!r}, which is unsafe to load.")
    migrate(state, path)
    widen_int8(state["model"], widen_experts)
    return state


def _texts(value: Any) -> Iterator[str]:
    """Each string among the settings, also as fairseq reads it where it expects another type."""
    if isinstance(value, Namespace | dict):
        items = vars(value) if isinstance(value, Namespace) else value
        value = [*items, *items.values()]
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, bytes | bytearray):
        yield repr(value)
    elif isinstance(value, str):
        yield value
        if "'" in value or '"' in value:
            with suppress(ValueError, SyntaxError, TypeError), catch_warnings():
                simplefilter("ignore")
                yield from _texts(ast.literal_eval(value))
