"""The data that a checkpoint's settings name, which may have moved or changed since."""

import os
from pathlib import Path

from fairseq_moe.checkpoints.file import Checkpoint

DICTIONARY_FLAGS = ("fixed_dictionary", "source_dict", "target_dict")
FILE_FLAGS = ("lang_dict", *DICTIONARY_FLAGS)


def named_files(checkpoint: Checkpoint, data: Path | None) -> dict[str, str]:
    """By flag, the files that its task read and that can still be found, first in `data`."""
    task, found = checkpoint.settings("task"), {}
    for name in filter(task.get, FILE_FLAGS):
        saved = Path(task[name])
        places = data and data / saved.name, _as_in_training(checkpoint, saved), saved
        if path := next((place for place in places if place and place.is_file()), None):
            found[name] = str(path)
    return found


def trained_folder(checkpoint: Checkpoint) -> Path | None:
    """Its data folder, unless that is gone or has had new dictionaries since."""
    data = checkpoint.settings("task").get("data")
    folder = _as_in_training(checkpoint, Path(str(data).split(os.pathsep)[0])) if data else None
    if folder is None or checkpoint.path is None:
        return None
    ages = [path.stat().st_mtime for path in folder.glob("dict*.txt")]
    return folder if ages and max(ages) <= checkpoint.path.stat().st_mtime else None


def _as_in_training(checkpoint: Checkpoint, path: Path) -> Path | None:
    """A relative path started where training ran, which --save-dir tells if the file is still there."""
    if path.is_absolute() or checkpoint.path is None:
        return path if path.is_absolute() else None
    save_dir = Path(checkpoint.settings("checkpoint").get("save_dir") or os.sep).parts
    folder = checkpoint.path.resolve().parent.parts
    start = len(folder) - len(save_dir)
    return Path(*folder[:start], path) if start > 0 and folder[start:] == save_dir else None
