"""Writes a result all at once or not at all, and never over an input."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fairseq_moe.errors import InputError


@contextmanager
def new_output(target: Path, force: bool, *inputs: Path, folder: bool = False) -> Iterator[Path]:
    """Yields where to write. With `force`, a folder's other files stay."""
    if target.exists():
        if any(source.exists() and target.samefile(source) for source in inputs):
            raise InputError(f"{target} is an input; choose another output.")
        if target.is_dir() != folder:
            raise InputError(
                f"{target} is not a {'folder' if folder else 'file'}; choose another output."
            )
        if not force and (not folder or any(target.iterdir())):
            raise InputError(f"{target} exists; add --force to replace it.")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        draft = Path(scratch, target.name)
        if folder:
            draft.mkdir()
        yield draft
        if folder and target.exists():
            for file in draft.iterdir():
                file.replace(target / file.name)
        else:
            draft.replace(target)
