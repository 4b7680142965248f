"""Reads and writes fairseq's checkpoint files."""

import pickle
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch import Tensor

from fairseq_moe.compat import safe_loading  # noqa: F401
from fairseq_moe.errors import InputError

Weights = dict[str, Tensor]


def read_tensors(path: Path) -> Any:
    """Memory-mapped, and with `weights_only`."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path.")
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        raise InputError(
            f"{path} is truncated, is no checkpoint, or holds objects that are unsafe to load."
        ) from error


@dataclass
class Checkpoint:
    weights: Weights
    cfg: dict[str, Any]
    args: Namespace | None = None
    """The flat settings of a checkpoint from before fairseq 0.10."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        state = read_tensors(path)
        if (
            not isinstance(state, dict)
            or "model" not in state
            or not (state.get("cfg") or state.get("args"))
        ):
            raise InputError(f"{path} is not a fairseq checkpoint.")
        args = state.get("args")
        return cls(state["model"], state.get("cfg") or dict.fromkeys(("model", "task"), args), args)

    def settings(self, group: str = "model") -> dict[str, Any]:
        """A live view: the command line saves some groups as a Namespace, and hydra as a dict."""
        values = self.cfg.get(group) or {}
        return vars(values) if isinstance(values, Namespace) else values

    @property
    def moe_layers(self) -> list[str]:
        suffix = ".moe_layer.experts.fc1.weight"
        return [key.removesuffix(suffix) for key in self.weights if key.endswith(suffix)]

    def write(self, path: Path) -> None:
        """With no optimiser state, so training goes on from it by --finetune-from-model."""
        history = {
            "criterion_name": "",
            "optimizer_name": "",
            "lr_scheduler_state": {},
            "num_updates": 0,
        }
        state = {
            "args": self.args,
            "cfg": self.cfg,
            "model": self.weights,
            "optimizer_history": [history],
            "extra_state": {"train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0}},
        }
        torch.save(state, path)


def shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in weights.items()}


def require_same_shapes(actual: Weights, expected: Weights, subject: object, other: object) -> None:
    ours, theirs = shapes(actual), shapes(expected)
    for key in theirs | ours:
        if ours.get(key) != theirs.get(key):
            cause = "; their dictionaries differ" if key.endswith("embed_tokens.weight") else ""
            raise InputError(
                f"{subject} does not match {other}: {key} is {ours.get(key, 'absent')} in the first "
                f"and {theirs.get(key, 'absent')} in the second{cause}."
            )
