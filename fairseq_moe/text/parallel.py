"""Reads aligned text files."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, product, repeat
from pathlib import Path

from fairseq_moe.errors import InputError
from fairseq_moe.text.lines import lines_of

SAMPLED_SENTENCES = 5_000_000
TEMPERATURE = 5


def count_lines(path: Path) -> int:
    return sum(1 for _ in lines_of(path))


@dataclass(frozen=True)
class ParallelText:
    source: Path
    target: Path

    @classmethod
    def find(
        cls, prefix: str, source: str, target: str, count: Callable[[Path], int] = count_lines
    ) -> "ParallelText":
        """`PREFIX.en-de.en`, `PREFIX.de-en.en` or `PREFIX.en`, checked for equal length."""
        ours, theirs = (_files(prefix, source, target, side) for side in range(2))
        paths = next(iter(ours.values())), next(iter(theirs.values()))
        if ours.keys() & theirs.keys() and next(iter(ours)) != next(iter(theirs)):
            raise InputError(
                f"{paths[0]} and {paths[1]} are named as parts of two corpora; "
                "add the missing side, or remove the lone file."
            )
        counts = list(map(count, paths))
        if counts[0] != counts[1]:
            raise InputError(f"{paths[0]} has {counts[0]} lines, but {paths[1]} has {counts[1]}.")
        if not any(map(all, text := cls(*paths))):
            raise InputError(f"{paths[0]} and {paths[1]} hold no pair of sentences.")
        return text

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(lines_of(self.source), lines_of(self.target), strict=True)


def _files(prefix: str, source: str, target: str, side: int) -> dict[int, Path]:
    """Those of one side that exist, by their kind of name, best first."""
    found: dict[int, Path] = {}
    spellings = ([name, name.replace("_", "-")] for name in (source, target))
    for *pair, suffix in product(*spellings, ("", ".gz")):
        for kind, middle in enumerate(("{0}-{1}.", "{1}-{0}.", "")):
            if (path := Path(f"{prefix}.{middle.format(*pair)}{pair[side]}{suffix}")).is_file():
                found.setdefault(kind, path)
    if not found:
        language = (source, target)[side]
        raise InputError(
            f"none of {prefix}.{source}-{target}.{language}, {prefix}.{language} and "
            f"{prefix}.{language}.gz exists."
        )
    return dict(sorted(found.items()))


def files_in(language: str, prefix: str) -> list[Path]:
    """`PREFIX.cs` and each `PREFIX.PAIR.cs`, plain or `.gz`."""
    start, names = Path(f"{prefix}."), "|".join({language, language.replace("_", "-")})
    pattern = re.compile(rf"{re.escape(start.name)}([\w-]+-[\w-]+\.)?({names})(\.gz)?")
    paths = sorted(path for path in start.parent.glob("*") if pattern.fullmatch(path.name))
    if not paths:
        raise InputError(f"none of {prefix}.{language} and {prefix}.PAIR.{language} exists.")
    if not any(any(lines_of(path)) for path in paths):
        raise InputError(f"{paths[0]} holds no sentence.")
    return paths


def balanced_lines(files: Mapping[str, Mapping[Path, int]]) -> Iterator[str]:
    """For learning pieces. `files` are each language's, with their numbers of lines.

    A language's share follows the fifth root of its size, so a small one's lines are repeated.
    """
    sizes = {language: sum(counts.values()) for language, counts in files.items()}
    largest = max(sizes.values())
    wanted = {name: largest * (size / largest) ** (1 / TEMPERATURE) for name, size in sizes.items()}
    shrinking = min(1, SAMPLED_SENTENCES / sum(wanted.values()))
    for language, paths in files.items():
        rate = shrinking * wanted[language] / sizes[language]
        for index, line in enumerate(chain.from_iterable(map(lines_of, paths))):
            if line:
                yield from repeat(line, int((index + 1) * rate) - int(index * rate))
