"""A model's dictionaries: each side's symbols, in the order of its embeddings."""

import re
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
# Special tokens and bytes, language tags in both styles, and the filling of a dictionary.
MARKER = re.compile(r"<.+>|__.+__|\[.+\]|madeupword\d+")

Symbols = tuple[str, ...]


class Dictionaries(NamedTuple):
    source: Symbols
    target: Symbols


def first_difference(data: Symbols, model: Symbols) -> str | None:
    """Says how the data's dictionary differs from the model's, if it does."""
    for index, pair in enumerate(zip_longest(data, model)):
        if None in pair:
            return f"it has {len(data):,} entries, and the model's has {len(model):,}"
        if pair[0] != pair[1]:
            return f"its entry {index} is {pair[0]!r}, and the model's is {pair[1]!r}"
    return None


def has_grown(data: Symbols, model: Symbols) -> bool:
    """Whether the data has all of the model's symbols, and more."""
    real = {symbol for symbol in model if not symbol.startswith("madeupword")}
    return len(data) > len(model) and real < set(data)


def advice_on_data(has_grown: bool) -> str:
    advice = "use data that was binarised with the model's dictionary"
    return advice + ", which `fairseq-moe extend` can give more languages and pieces" * has_grown


def write_dictionary(symbols: Symbols, path: Path) -> None:
    """In fairseq's format, which leaves out the special symbols."""
    seen, lines = set(SPECIAL_SYMBOLS), []
    for symbol in symbols[len(SPECIAL_SYMBOLS) :]:
        lines.append(f"{symbol} 1{' #fairseq:overwrite' * (symbol in seen)}\n")
        seen.add(symbol)
    path.write_text("".join(lines), encoding="utf-8")
