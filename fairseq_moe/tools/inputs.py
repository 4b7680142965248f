"""The files that a tool may read, and so must not write."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fairseq_moe.checkpoints.data_paths import named_files, trained_folder
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import InputError

DATA_FILES = ("dict*.txt", "*.idx", "*.bin", "*.model")


def inputs_of(checkpoints: Iterable[Path], data: Path | None) -> list[Path]:
    """The checkpoints, and what fairseq reads of `data` and of the data that they name."""
    paths, folders = list(checkpoints), [data]
    for path in list(paths):
        with suppress(InputError):  # The tool says what is wrong with it.
            checkpoint = Checkpoint.read(path, widen_experts=False)
            folders.append(trained_folder(checkpoint))
            paths += map(Path, named_files(checkpoint, data).values())
    for folder in filter(None, dict.fromkeys(folders)):
        paths += [folder, *(path for pattern in DATA_FILES for path in folder.glob(pattern))]
    return paths
