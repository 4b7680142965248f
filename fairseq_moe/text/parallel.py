"""Reads aligned text files."""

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
        pairs = [f"{source}-{target}.", f"{target}-{source}.", ""]

        def locate(language: str) -> Path:
            for pair, joiner, suffix in product(pairs, "_-", ("", ".gz")):
                name = f"{pair}{language}".replace("_", joiner)
                if (path := Path(f"{prefix}.{name}{suffix}")).is_file():
                    return path
            raise InputError(
                f"none of {prefix}.{pairs[0]}{language}, {prefix}.{language} and "
                f"{prefix}.{language}.gz exists."
            )

        paths = locate(source), locate(target)
        counts = list(map(count, paths))
        if counts[0] != counts[1]:
            raise InputError(f"{paths[0]} has {counts[0]} lines, but {paths[1]} has {counts[1]}.")
        if not any(map(all, text := cls(*paths))):
            raise InputError(f"{paths[0]} and {paths[1]} hold no pair of sentences.")
        return text

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(lines_of(self.source), lines_of(self.target), strict=True)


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
