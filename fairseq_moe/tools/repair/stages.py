"""Runs the repairs that the memory allows, and keeps each only if held-back sentences gain by it."""

import sys
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from fairseq_moe.checkpoints.file import Checkpoint, Weights
from fairseq_moe.checkpoints.loading import has_room, usable_bytes
from fairseq_moe.checkpoints.on_disk import stacked
from fairseq_moe.checkpoints.precision import stored_in, widen_int8
from fairseq_moe.tools.batches import Sentence, alike_in_length
from fairseq_moe.tools.records import blank_model, open_model, records
from fairseq_moe.tools.repair.descent import STEP_TOKENS, bytes_to_train
from fairseq_moe.tools.repair.distillation import distilled, divergence, features
from fairseq_moe.tools.repair.layer_fit import examples_in, fitted_layer
from fairseq_moe.tools.repair.text import filled_up, up_to
from fairseq_moe.transformer.model import Transformer
from fairseq_moe.translator import choose_device

HELD_BACK_TOKENS, FITTED_TOKENS, MOST_TOKENS = 2**12, 2**16, 2**23
HELD_BACK_SHARE = 0.1  # Of a small text.
ROUNDING_ERROR = 1e-5


def tokens_for(steps: int) -> int:
    """How much text a repair can use."""
    return min(MOST_TOKENS, steps * STEP_TOKENS + HELD_BACK_TOKENS)


def held_back_of(sentences: list[Sentence]) -> list[Sentence]:
    """The first few, which no repair learns from."""
    return list(up_to(HELD_BACK_TOKENS, sentences[: ceil(HELD_BACK_SHARE * len(sentences))]))


class Room(NamedTuple):
    """What the memory allows."""

    to_load: bool
    """The whole model."""
    to_fit: bool
    to_distil: bool

    @classmethod
    def of(cls, whole: Transformer, pruned: Transformer, device: torch.device) -> "Room":
        usable, to_load = usable_bytes(device), has_room(whole, device, torch.float32)
        models = torch.float32.itemsize * sum(
            each.parameter_counts()[0] for each in (whole, pruned)
        )
        layers = [bytes_to_train(layer) for layer in pruned.moe_layers().values()]
        return cls(to_load, max(layers) < usable, to_load and models + sum(layers) < usable)


class Judge:
    """Holds the whole model's predictions, and the best pruned weights so far."""

    def __init__(
        self, pruned: Checkpoint, whole: Checkpoint, held_back: list[Sentence], layers_on_disk: bool
    ) -> None:
        self._batches, self._layers_on_disk = alike_in_length(held_back, whole), layers_on_disk
        self._tokens = sum(len(sentence.previous) for sentence in held_back)
        self._expected = list(map(partial(features, open_model(whole)), self._batches))
        self.best, self.divergence = pruned, self._divergence_of(pruned)
        _say(f"after dropping experts: divergence {self.divergence:.4f} from the original model")

    def consider(self, stage: str, new: Weights) -> None:
        candidate = replace(self.best, weights=self.best.weights | new)
        found = self._divergence_of(candidate)
        if is_better := found < self.divergence:  # NaN is not.
            self.best, self.divergence = candidate, found
        _say(f"{stage}: divergence {found:.4f}{'' if is_better else ', so that is undone'}")

    def _divergence_of(self, pruned: Checkpoint) -> float:
        """The mean for a token."""
        model = open_model(pruned, self._layers_on_disk)
        total = sum(
            divergence(features(model, batch), expected, model.decoder.output_projection).item()
            for batch, expected in zip(self._batches, self._expected, strict=True)
        )
        return abs(total) / self._tokens  # Rounding may give it a sign.


def repaired(
    pruned: Checkpoint,
    whole: Checkpoint,
    sentences: list[Sentence],
    steps: int,
    precision: str | None,
    scratch: Path,
) -> Checkpoint:
    """`sentences` are in random order, and the result will be written in `precision`."""
    device = choose_device(None, "fp32")
    room = Room.of(blank_model(whole), blank_model(pruned), device)
    if len(sentences) < 2 or not room.to_fit:
        lack = (
            "a second sentence to check it on" if room.to_fit else "the memory to train one layer"
        )
        _say(f"note: experts are only dropped, as a repair needs {lack}.")
        return pruned
    if not room.to_distil:
        _say(
            "note: the model is too large to distil in this memory, so its layers are only fitted."
        )

    held_back = held_back_of(sentences)
    judge = Judge(pruned, whole, held_back, layers_on_disk=not room.to_load)
    if judge.divergence < ROUNDING_ERROR:
        _say("note: the predictions have not changed, so there is nothing to repair.")
        return pruned
    sentences = filled_up(sentences[len(held_back) :], tokens_for(steps))
    as_stored = partial(_as_stored, old=pruned.weights, precision=precision, scratch=scratch)

    batches = alike_in_length(up_to(FITTED_TOKENS, sentences), whole)
    examples = examples_in(
        records(whole, tqdm(batches, "running the whole model", disable=None)), scratch
    )
    fitted: Weights = {}
    for name in tqdm(list(examples), "fitting layers", disable=None):
        fitted |= as_stored(fitted_layer(pruned, name, examples.pop(name), steps, device))
    judge.consider("after fitting the layers", fitted)

    if room.to_distil:
        batches = alike_in_length(sentences, whole, STEP_TOKENS)
        new = distilled(open_model(judge.best), open_model(whole), batches, steps)
        judge.consider("after distilling", as_stored(new))
    return judge.best


def _as_stored(new: Weights, old: Weights, precision: str | None, scratch: Path) -> Weights:
    """Rounded as the file will hold them, since that is the model to judge. They wait on disk."""
    new = {key: weight.to("cpu", old[key].dtype) for key, weight in new.items()}
    if precision:
        new = stored_in(new, precision, scratch)
        widen_int8(new, with_experts=True)
    return {key: stacked([weight], scratch)[0] for key, weight in new.items()}


def _say(line: str) -> None:
    print(line, file=sys.stderr)
