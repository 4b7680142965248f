"""Reads and writes fairseq's checkpoint files."""

from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fairseq_moe.checkpoints.card import KEY, Card
from fairseq_moe.checkpoints.migrations import card_of, settings_of
from fairseq_moe.checkpoints.precision import is_int8, stored_in
from fairseq_moe.checkpoints.reading import read_state, read_tensors
from fairseq_moe.errors import InputError

Weights = dict[str, Tensor]
EMBEDDINGS = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
OUTPUT, OUTPUT_BIAS = "decoder.output_projection.weight", "decoder.output_projection.bias"


@dataclass
class Checkpoint:
    weights: Weights
    cfg: dict[str, Any]
    card: Card = field(default_factory=Card)
    args: Namespace | None = None
    """The flat settings of a checkpoint from before fairseq 0.10."""
    path: Path | None = None

    @classmethod
    def read(cls, path: Path, widen_experts: bool = True) -> "Checkpoint":
        """Its weights stay on disk until they are used.

        Those in int8 are widened at once, unless they are experts that may stay `Int8Experts`.
        """
        state = read_state(path, widen_experts=widen_experts)
        args = state.get("args")
        if not (state.get("cfg") or args):
            raise InputError(f"{path} is not a fairseq checkpoint.")
        cfg = state.get("cfg") or dict.fromkeys(("model", "task"), args)
        return cls(state["model"], cfg, card_of(state), args, path)

    def settings(self, group: str = "model") -> dict[str, Any]:
        return settings_of({"cfg": self.cfg}, group)

    @property
    def has_encoder(self) -> bool:
        """A language model has none."""
        return self.settings().get("encoder_layers") is not None or any(
            key.startswith("encoder.") for key in self.weights
        )

    @property
    def moe_layers(self) -> list[str]:
        suffix = ".moe_layer.experts.fc1.weight"
        return [key.removesuffix(suffix) for key in self.weights if key.endswith(suffix)]

    def tied_weights(self) -> Weights:
        """From a GPU, fairseq saves a copy of a shared embedding for each of its uses."""
        flags, (source, target) = self.settings(), EMBEDDINGS
        copies = [OUTPUT] if flags.get("share_decoder_input_output_embed") else []
        copies = [source, OUTPUT] if flags.get("share_all_embeddings") else copies
        return self.weights | {key: self.weights[target] for key in copies if key in self.weights}

    def write(self, path: Path, precision: str | None = None) -> None:
        """With no optimiser state, so training goes on from it by --finetune-from-model."""
        weights = self.tied_weights()
        history = {
            "criterion_name": "",
            "optimizer_name": "",
            "lr_scheduler_state": {},
            "num_updates": 0,
        }
        state = {
            "args": self.args,
            "cfg": self.cfg,
            "model": stored_in(weights, precision, path.parent) if precision else weights,
            "optimizer_history": [history],
            "task_state": {KEY: self.card.to_plain()},
            "extra_state": {"train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0}},
        }
        with path.open("wb") as file:  # So that a full disk raises an OSError.
            torch.save(state, file)


def int8_if_it_is(path: Path) -> str | None:
    """The `precision` that writes its matrices as they are stored."""
    return "int8" if is_int8(read_tensors(path)["model"]) else None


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
