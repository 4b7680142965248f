"""What a language's code, such as de, deu_Latn or pt_BR, says about its text."""

from langcodes import Language
from sentencex import segment

# Written with no space between sentences, and with none between words.
RUN_ON = {"zh", "yue", "ja"}
UNSPACED = RUN_ON | {"th", "km", "lo", "my", "bo", "dz"}


def iso_code(language: str) -> str:
    """Its shortest code, with no script or region. Empty for a name that is no code."""
    try:
        return Language.get(language).prefer_macrolanguage().language or ""
    except ValueError:
        return ""


def split_sentences(line: str, language: str) -> list[str]:
    """A part with no letter or digit, such as an emoji, stays with its neighbour."""
    sentences: list[str] = []
    previous_has_words = False
    for part in segment(iso_code(language) or "en", line):
        has_words = any(map(str.isalnum, part))
        if not sentences or (has_words and previous_has_words):
            sentences.append(part)
        else:
            sentences[-1] += part
        previous_has_words |= has_words
    # Whatever the library does, no text may be lost.
    whole = "".join("".join(sentences).split()) == "".join(line.split())
    return [sentence.strip() for sentence in sentences] if whole else [line]


def join_sentences(sentences: list[str], language: str) -> str:
    return ("" if iso_code(language) in RUN_ON else " ").join(filter(None, sentences))
