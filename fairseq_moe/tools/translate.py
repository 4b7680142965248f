"""`fairseq-moe translate`."""

import io
import select
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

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


class _StandardInput(io.FileIO):
    """Calls `on_idle` before it waits for a person, or for a pipe with nothing in it."""

    def __init__(self, on_idle: Callable[[], None]) -> None:
        super().__init__(sys.stdin.fileno(), closefd=False)
        self._on_idle = on_idle

    def readinto(self, buffer: Any) -> int | None:
        if not select.select([self], [], [], IDLE_SECONDS)[0]:
            self._on_idle()
        return super().readinto(buffer)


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
        file: BinaryIO = sys.stdout.buffer
        if output:
            inputs = model, input or Path("/dev/stdin")
            draft = stack.enter_context(new_output(output, force, *inputs))
            file = stack.enter_context(draft.open("wb"))
        # A bad line should stop the job at its start, and not hours into it.
        count = sum(1 for _ in lines_of(input, LONGEST_LINE)) if input and input.is_file() else None
        job = Job(Translator(model, **options), source_lang, target_lang, beam, split)
        talking = file.isatty() or (input is None and sys.stdin.isatty())
        progress = stack.enter_context(tqdm(total=count, unit=" lines", disable=talking or None))
        window = _Window(job, file, progress)
        if input:
            lines = lines_of(input, LONGEST_LINE)
        else:
            stream = io.BufferedReader(_StandardInput(window.flush))
            lines = read_lines(stream, "standard input", LONGEST_LINE)
        for line in lines:
            window.add(line)
        window.flush()
