"""Writes a result only once it is complete, and never over an input."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fairseq_moe.errors import InputError


@contextmanager
def new_output(
    target: Path, force: bool, *inputs: Path, folder_of: tuple[str, ...] = ()
) -> Iterator[Path]:
    """Yields where to write.

    For a folder, `folder_of` has patterns for the files that are read together. With `force`, the
    folder's other files stay.
    """
    if target.exists():
        _require_replaceable(target, force, inputs, bool(folder_of))
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # On the target's own file system, where a rename is atomic.
    with TemporaryDirectory(
        dir=target if target.is_dir() else target.parent, prefix=".draft-"
    ) as scratch:
        draft = Path(scratch, target.name)
        if folder_of:
            draft.mkdir()
        yield draft
        if not target.is_dir():
            draft.replace(target)
            return
        for old in (file for pattern in folder_of for file in target.glob(pattern)):
            if not (draft / old.name).exists():
                raise InputError(
                    f"{old} would not match the new files; remove it, or choose another folder."
                )
        for file in draft.iterdir():
            file.replace(target / file.name)


def _require_replaceable(target: Path, force: bool, inputs: tuple[Path, ...], folder: bool) -> None:
    if any(source.exists() and target.samefile(source) for source in inputs):
        raise InputError(f"{target} is an input; choose another output.")
    if target.is_dir() != folder:
        raise InputError(
            f"{target} is not a {'folder' if folder else 'file'}; choose another output."
        )
    if not force and (not folder or any(target.iterdir())):
        raise InputError(f"{target} exists; add --force to replace it.")
