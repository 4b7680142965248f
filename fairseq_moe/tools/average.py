"""`fairseq-moe average`."""

from importlib import import_module
from pathlib import Path

from tqdm import tqdm

from fairseq_moe.checkpoints.edits import add_to_mean, start_mean
from fairseq_moe.checkpoints.file import Checkpoint, require_same_shapes
from fairseq_moe.errors import InputError
from fairseq_moe.settings import SIDES
from fairseq_moe.tools.output import data_files, new_output


def average(
    checkpoints: list[Path], output: Path, force: bool = False, data: Path | None = None
) -> None:
    """The mean of the weights, with the settings and the integer state of the last checkpoint."""
    with new_output(output, force, *checkpoints, *data_files(data)) as draft:
        first = Checkpoint.read(checkpoints[0])
        mean = start_mean(first.weights)
        for count, path in enumerate(tqdm(checkpoints, desc="checkpoints", disable=None), 1):
            latest = Checkpoint.read(path)
            require_same_shapes(latest.weights, mean, path, checkpoints[0])
            if _descent(latest) != _descent(first):
                raise InputError(
                    f"{path} and {checkpoints[0]} do not descend from one run in one way, so their "
                    "mean would not translate; decode them as an ensemble, with --path A:B."
                )
            add_to_mean(mean, latest.weights, count)
            latest.weights = mean
        if (
            data or not latest.card.dictionaries
        ):  # Only this needs fairseq, which is slow to import.
            import_module("fairseq_moe.tools.inspection").complete_card(latest, data)
        latest.write(draft)


def _descent(checkpoint: Checkpoint) -> tuple:
    kept_layers = (checkpoint.settings().get(f"moe_{side}_layer_origins") for side in SIDES)
    return checkpoint.card.lineage, *kept_layers
