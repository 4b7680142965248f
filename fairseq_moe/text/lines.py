"""Reads a text file as people save it, one normalised line at a time."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fairseq_moe.errors import InputError
from fairseq_moe.text.pieces import normalise

# Bytes that are not UTF-8, and NUL, which UTF-16 and UTF-32 with no byte-order mark are full of.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def lines_of(path: Path, longest: int | None = None) -> Iterator[str]:
    """Of a plain or a `.gz` file."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield from read_lines(file, path, longest)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is truncated or is not a gzip file.") from error


def read_lines(file: Any, name: object, longest: int | None = None) -> Iterator[str]:
    """A line feed ends a line. So does a carriage return, in a file that starts with no other."""
    start = file.peek(io.DEFAULT_BUFFER_SIZE).rstrip(b"\r\n")
    newline = None if b"\r" in start and b"\n" not in start else "\n"
    with io.TextIOWrapper(file, "utf-8", "surrogateescape", newline) as text:
        read = partial(text.readline, longest + len("\r\n") if longest else -1)
        for number, line in enumerate(iter(read, ""), 1):
            yield checked(line, f"line {number} of {name}", longest)


def checked(line: str, name: str, longest: int | None) -> str:
    """The line, normalised, unless it is no text or has more than `longest` characters."""
    if NOT_TEXT.search(line):
        raise InputError(f"{name} is not UTF-8 text; save the file as UTF-8.")
    if longest and len(line.removesuffix("\n").removesuffix("\r")) > longest:
        raise InputError(f"{name} has more than {longest:,} characters; break it into lines.")
    return normalise(line)
