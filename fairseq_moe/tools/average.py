"""`fairseq-moe average`."""

from pathlib import Path

from tqdm import tqdm

from fairseq_moe.checkpoints.edits import add_to_mean, start_mean
from fairseq_moe.checkpoints.file import Checkpoint, require_same_shapes
from fairseq_moe.tools.output import new_output


def average(checkpoints: list[Path], output: Path, force: bool = False) -> None:
    """The mean of the weights, with the settings and the integer state of the last checkpoint."""
    with new_output(output, force, *checkpoints) as draft:
        mean = start_mean(Checkpoint.read(checkpoints[0]).weights)
        for count, path in enumerate(tqdm(checkpoints, desc="checkpoints", disable=None), 1):
            latest = Checkpoint.read(path)
            require_same_shapes(latest.weights, mean, path, checkpoints[0])
            add_to_mean(mean, latest.weights, count)
            latest.weights = mean
        latest.write(draft)
