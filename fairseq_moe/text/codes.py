"""What a language's code, such as de, deu_Latn or pt_BR, says about its text."""

import re
from itertools import pairwise

from langcodes import Language
from sentencex import segment

# Written with no space between sentences, and with none between words.
RUN_ON = {"zh", "yue", "ja"}
UNSPACED = RUN_ON | {"th", "km", "lo", "my", "bo", "dz"}

MARKS = r"""["'`()\[\]{}<>«»‹›“”„‟‘’‚「」『』（）《》]"""  # noqa: RUF001
OPENING = re.compile(rf"(?:(?<= )(?:« |{MARKS})+|[“「『（《]+)$")  # noqa: RUF001


def iso_code(language: str) -> str:
    """Its shortest code, with no script or region. Empty for a name that is no code."""
    try:
        return Language.get(language).prefer_macrolanguage().language or ""
    except ValueError:
        return ""


def split_sentences(line: str, language: str) -> list[str]:
    """Also within quotes and brackets, which the library would keep whole however long they are."""
    masked, cuts, end = re.sub(MARKS, " ", line), [], 0
    for part in map(str.strip, segment(iso_code(language) or "en", masked)):
        start = masked.find(part, end)
        if start < 0 or not any(map(str.isalnum, part)):  # Lone marks stay with a neighbour.
            continue
        gap = line[end:start]
        if end and not (part[0].islower() and gap.strip()):  # As in: "Stop!" she said.
            opening = OPENING.search(gap[-8:])
            cuts.append(start - len(opening[0]) if opening else start)
        end = start + len(part)
    return [line[a:b].strip() for a, b in pairwise([0, *cuts, len(line)])]


def join_sentences(sentences: list[str], language: str) -> str:
    return ("" if iso_code(language) in RUN_ON else " ").join(filter(None, sentences))
