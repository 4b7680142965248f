"""`fairseq-moe translate`."""

import gzip
import io
import os
import select
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from fairseq_moe.errors import InputError
from fairseq_moe.text.lines import lines_of, read_lines
from fairseq_moe.tools.output import new_output
from fairseq_moe.translator import LONGEST_LINE, Job, Translator

# Lines are sorted by length within a window, which ends at either size.
WINDOW_LINES, WINDOW_CHARACTERS = 4096, 500_000
IDLE_SECONDS = 0.005


class _Window:
    def __init__(self, job: Job, output: BinaryIO, progress: tqdm) -> None:
        self._job, self._output, self._progress = job, output, progress
        self._lines: list[str] = []
        self._characters = 0

    def add(self, line: str) -> None:
        self._lines.append(line)
        self._characters += len(line)
        if len(self._lines) >= WINDOW_LINES or self._characters >= WINDOW_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        lines, self._lines, self._characters = self._lines, [], 0
        translations = self._job(lines, self._progress.update)
        self._output.write("".join(f"{line}\n" for line in translations).encode())
        self._output.flush()


class _Stream(io.FileIO):
    """Calls `on_idle` before it waits for a person, or for a pipe with nothing in it."""

    def __init__(self, path: Path | None, on_idle: Callable[[], None]) -> None:
        super().__init__(path or sys.stdin.fileno(), closefd=path is not None)
        self._on_idle = on_idle

    def readinto(self, buffer: Any) -> int | None:
        if not select.select([self], [], [], IDLE_SECONDS)[0]:
            self._on_idle()
        return super().readinto(buffer)


def _lines(path: Path | None, on_idle: Callable[[], None]) -> Iterator[str]:
    if path and path.is_file():
        return lines_of(path, LONGEST_LINE)
    stream = io.BufferedReader(_Stream(path, on_idle))
    return read_lines(stream, path or "standard input", LONGEST_LINE)


def _count_lines(path: Path | None) -> int | None:
    """Of what can be read twice, so that a bad line stops the job at its start."""
    if path:
        return sum(1 for _ in lines_of(path, LONGEST_LINE)) if path.is_file() else None
    descriptor = sys.stdin.fileno()
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return None
    start = os.lseek(descriptor, 0, os.SEEK_CUR)
    count = sum(1 for _ in _lines(None, lambda: None))
    os.lseek(descriptor, start, os.SEEK_SET)
    return count


def translate(
    model: Path,
    source_lang: str | None = None,
    target_lang: str | None = None,
    input: Path | None = None,
    output: Path | None = None,
    beam: int = 5,
    split: bool = True,
    force: bool = False,
    **options: Any,
) -> None:
    """From standard input and to standard output, unless given files. `options` are `Translator`'s."""
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer
        if output:
            inputs = model, input or Path("/dev/stdin")
            draft = stack.enter_context(new_output(output, force, *inputs))
            file = stack.enter_context(draft.open("wb"))
            if output.suffix == ".gz":
                file = stack.enter_context(gzip.open(file, "wb"))
        count = _count_lines(input)
        job = Job(Translator(model, **options), source_lang, target_lang, beam, split)
        talking = file.isatty() or (input is None and sys.stdin.isatty())
        progress = stack.enter_context(tqdm(total=count, unit=" lines", disable=talking or None))
        window = _Window(job, file, progress)
        try:
            for line in _lines(input, window.flush):
                window.add(line)
        except InputError:
            window.flush()  # A pipe's lines before the bad one cannot be read again.
            raise
        window.flush()
