"""`fairseq-moe average`."""

from importlib import import_module
from pathlib import Path

import torch
from tqdm import tqdm

from fairseq_moe.checkpoints.card import UNKNOWN_RUN
from fairseq_moe.checkpoints.edits import add_to_mean, start_mean
from fairseq_moe.checkpoints.file import Checkpoint, require_same_shapes
from fairseq_moe.errors import InputError
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.output import new_output

# The cosine between two runs' weights is near 0, and that within one run far above this.
LEAST_COSINE = 0.1
SAMPLED_MATRICES = 16


def average(
    checkpoints: list[Path], output: Path, force: bool = False, data: Path | None = None
) -> None:
    """The mean of the weights, with the settings and the integer state of the last checkpoint."""
    with new_output(output, force, *inputs_of(checkpoints, data)) as draft:
        read = [Checkpoint.read(path) for path in checkpoints]
        first, last = read[0], read[-1]
        for checkpoint in read:
            require_same_shapes(checkpoint.weights, first.weights, checkpoint.path, first.path)
            _require(_of_one_run(checkpoint, first), checkpoint, first)
        for checkpoint in read:
            if data or not checkpoint.card.dictionaries:  # Only this needs fairseq's slow import.
                inspection = import_module("fairseq_moe.tools.inspection")
                inspection.complete_card(checkpoint, data, say=checkpoint is last)
        known = [checkpoint for checkpoint in read if checkpoint.card.dictionaries]
        for checkpoint in known:
            _require(
                checkpoint.card.dictionaries == known[0].card.dictionaries, checkpoint, known[0]
            )
        mean = start_mean(first.weights)
        for count, checkpoint in enumerate(tqdm(read, desc="checkpoints", disable=None), 1):
            add_to_mean(mean, checkpoint.weights, count)
            checkpoint.weights = mean  # Frees the pages of its file.
        last.write(draft)


def _require(related: bool, one: Checkpoint, other: Checkpoint) -> None:
    if not related:
        raise InputError(
            f"{one.path} and {other.path} do not descend from one run in one way, so their mean "
            "would not translate; decode them as an ensemble, with --path A:B."
        )


def _of_one_run(one: Checkpoint, other: Checkpoint) -> bool:
    if one.card.lineage != other.card.lineage:
        return False
    if not one.card.lineage[0].startswith(UNKNOWN_RUN):
        return True
    keys = [key for key, weight in one.weights.items() if weight.dim() == 2][:SAMPLED_MATRICES]
    a, b = (
        torch.cat([each.weights[key][:256].flatten().float() for key in keys])
        for each in (one, other)
    )
    return bool(torch.cosine_similarity(a, b, dim=0) > LEAST_COSINE)
