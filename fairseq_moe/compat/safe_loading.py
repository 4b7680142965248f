"""Has fairseq open every checkpoint as this package does: as data, with `weights_only` on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import torch
from fairseq import checkpoint_utils

from fairseq_moe.checkpoints.reading import State, read_state
from fairseq_moe.compat.patching import Overlay, Substitute

Edit = Callable[[State], None]

_EDITS: ContextVar[tuple[Edit, ...]] = ContextVar("edits", default=())
_MAPPED = ContextVar("mapped", default=False)


@contextmanager
def editing(edit: Edit, mapped: bool = False) -> Iterator[None]:
    """Show `edit` each checkpoint before fairseq sees it. `mapped` leaves its tensors on disk."""
    tokens = _EDITS.set((*_EDITS.get(), edit)), _MAPPED.set(mapped or _MAPPED.get())
    try:
        yield
    finally:
        _EDITS.reset(tokens[0])
        _MAPPED.reset(tokens[1])


def _load(file: BinaryIO, **_: Any) -> State:
    state = read_state(Path(file.name), _MAPPED.get())
    for edit in _EDITS.get():
        edit(state)
    return state


_load_safely = Substitute((checkpoint_utils,), "torch", Overlay(torch, load=_load))
