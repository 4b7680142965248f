"""Writes a result only once it is complete, and never over an input."""

import errno
import glob
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fairseq_moe.errors import InputError

DRAFT = ".draft-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def new_output(
    target: Path, force: bool, *inputs: Path, folder_of: tuple[str, ...] = ()
) -> Iterator[Path]:
    """Yields where to write.

    For a folder, `folder_of` has patterns for the files that are read together. With `force`, the
    folder's other files stay.
    """
    if target.exists():
        require_no_input(target, inputs)
        _require_replaceable(target, force, bool(folder_of))
    target = target.resolve()
    # On the target's own file system, where a rename is atomic.
    home, prefix = target if target.is_dir() else target.parent, f"{DRAFT}{target.name}-"
    home.mkdir(parents=True, exist_ok=True)
    for left_by_a_kill in home.glob(glob.escape(prefix) + 8 * "?"):
        shutil.rmtree(left_by_a_kill)
    with TemporaryDirectory(dir=home, prefix=prefix) as scratch:
        draft = Path(scratch, target.name)
        if folder_of:
            draft.mkdir()
        with _naming_failed_writes(target):
            yield draft
        if target.is_dir():
            _move_into(target, draft, inputs, folder_of)
        else:
            draft.replace(target)


def require_no_input(target: Path, inputs: Iterable[Path]) -> None:
    if target.exists() and any(source.exists() and target.samefile(source) for source in inputs):
        raise InputError(f"{target} is an input; choose another output.")


def _require_replaceable(target: Path, force: bool, folder: bool) -> None:
    if not (target.is_dir() if folder else target.is_file()):
        raise InputError(
            f"{target} is not a {'folder' if folder else 'file'}; choose another output."
        )
    empty = folder and all(path.name.startswith(DRAFT) for path in target.iterdir())
    if not (force or empty):
        raise InputError(f"{target} exists; choose another name, or add --force to replace it.")


@contextmanager
def _naming_failed_writes(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch hides a failed write behind its failure to close the file.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            raise InputError(f"cannot write {target}: {cause.strerror}.") from error
        raise


def _move_into(target: Path, draft: Path, inputs: Iterable[Path], together: Iterable[str]) -> None:
    for old in (file for pattern in together for file in target.glob(pattern)):
        inside = old.relative_to(target)
        if not (draft / inside).exists() and not inside.parts[0].startswith(DRAFT):
            raise InputError(
                f"{old} would not match the new files; remove it, or choose another folder."
            )
    files = {file: target / file.relative_to(draft) for file in draft.rglob("*") if file.is_file()}
    for place in files.values():
        require_no_input(place, inputs)
    for file, place in files.items():
        place.parent.mkdir(exist_ok=True)
        file.replace(place)
