"""Reads aligned text files."""

import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fairseq_moe.errors import InputError
from fairseq_moe.text.pieces import normalise


def sentences(path: Path) -> Iterator[str]:
    """A line feed ends a sentence. So does a carriage return, in a file with no other line end."""
    number = 0
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if b"\0" in line:
                    raise UnicodeError  # UTF-16 and UTF-32 with no byte-order mark would decode.
                alone = number == 1 and not file.peek(1)
                for sentence in line.splitlines() if alone else [line]:
                    yield normalise(sentence.decode())
    except UnicodeError as error:
        raise InputError(
            f"line {number} of {path} is not UTF-8 text; save the file as UTF-8."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is truncated or is not a gzip file.") from error


@dataclass(frozen=True)
class ParallelText:
    source: Path
    target: Path

    @classmethod
    def find(cls, prefix: str, source: str, target: str) -> "ParallelText":
        """`PREFIX.en-de.en` or else `PREFIX.en`, plain or `.gz`, checked for equal length."""

        def locate(language: str) -> Path:
            for stem in (f"{prefix}.{source}-{target}.{language}", f"{prefix}.{language}"):
                for path in filter(Path.is_file, (Path(stem), Path(f"{stem}.gz"))):
                    return path
            raise InputError(f"neither {prefix}.{language} nor {prefix}.{language}.gz exists.")

        paths = locate(source), locate(target)
        counts = [sum(1 for _ in sentences(path)) for path in paths]
        if counts[0] != counts[1]:
            raise InputError(f"{paths[0]} has {counts[0]} lines, but {paths[1]} has {counts[1]}.")
        if not any(map(all, text := cls(*paths))):
            raise InputError(f"{paths[0]} and {paths[1]} hold no pair of sentences.")
        return text

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(sentences(self.source), sentences(self.target), strict=True)
