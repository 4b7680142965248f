"""The one way in which raw text becomes SentencePiece pieces, and pieces become text."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize

import sentencepiece

from fairseq_moe.errors import InputError, SettingError

PIECES_FILE = "sentencepiece.bpe.model"
WORD_START = "\u2581"
# In the order of fairseq's dictionary. With a tab in their names, no sentence can contain them.
SPECIAL_PIECES: dict[str, Any] = {
    f"{name}_{key}": value
    for index, name in enumerate(("bos", "pad", "eos", "unk"))
    for key, value in (("id", index), ("piece", f"<\t{name}>"))
}
BYTES = 256
BYTE_PIECES = re.compile(r"(?<!\S)<0x[0-9A-F]{2}>(?: <0x[0-9A-F]{2}>)*(?!\S)")
LONGEST_SENTENCE_BYTES = 2**14


def normalise(line: str) -> str:
    """No byte-order mark, composed accents, and one space for any run of white space."""
    return " ".join(normalize("NFC", line.removeprefix("\ufeff")).split())


def join_pieces(pieces: str) -> str:
    """Pieces with spaces between them -> one line of text."""

    def characters(run: re.Match) -> str:
        text = bytes(int(piece[1:-1], 16) for piece in run[0].split()).decode(errors="replace")
        return re.sub(r"\s", WORD_START, text)

    return BYTE_PIECES.sub(characters, pieces).replace(" ", "").replace(WORD_START, " ").strip()


@dataclass(frozen=True)
class Tokeniser:
    model: bytes = field(repr=False)
    """A SentencePiece model file."""
    normalises: bool
    """Whether its text goes through `normalise`. Other people's models bring their own rules."""

    @classmethod
    def learn(cls, sentences: Iterator[str], size: int) -> "Tokeniser":
        """At most `size` pieces, and one for each byte, which spell any other character."""
        sentencepiece.set_random_generator_seed(1)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=sentences,
                model_writer=(model := io.BytesIO()),
                model_type="bpe",
                vocab_size=size + BYTES,
                hard_vocab_limit=False,
                # Text must come back as it went in, or BLEU would use altered references.
                byte_fallback=True,
                character_coverage=1.0,
                normalization_rule_name="identity",
                max_sentence_length=LONGEST_SENTENCE_BYTES,
                minloglevel=2,
                **SPECIAL_PIECES,
            )
        except RuntimeError as error:
            needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
            cause = f"it needs {int(needed[1]) - BYTES} or more." if needed else error
            raise SettingError(f"--vocab-size {size} does not suit this text: {cause}") from error
        return cls(model.getvalue(), True)

    @classmethod
    def read(cls, path: Path) -> "Tokeniser":
        model = path.read_bytes()
        try:
            first_piece = cls(model, False).processor.id_to_piece(0)
        except (RuntimeError, IndexError) as error:
            raise InputError(f"{path} is truncated or is not a SentencePiece model.") from error
        return cls(model, first_piece == SPECIAL_PIECES["bos_piece"])

    @classmethod
    def of_folder(cls, folder: Path) -> "Tokeniser | None":
        return cls.read(folder / PIECES_FILE) if (folder / PIECES_FILE).is_file() else None

    @cached_property
    def processor(self) -> sentencepiece.SentencePieceProcessor:
        return sentencepiece.SentencePieceProcessor(model_proto=self.model)

    @cached_property
    def pieces(self) -> tuple[str, ...]:
        return tuple(self.processor.id_to_piece(list(range(len(self.processor)))))

    def encode(self, lines: list[str], **options: Any) -> list[list[Any]]:
        """Raw lines -> the ids of their pieces, or what SentencePiece's `options` ask for."""
        lines = list(map(normalise, lines)) if self.normalises else lines
        threads = 1 if len(lines) < 100 else -1
        return self.processor.encode(lines, num_threads=threads, **options)

    def is_in_pieces(self, line: str) -> bool:
        starts = (word for word in line.split() if word.startswith(WORD_START))
        return any(self.processor[word] != self.processor.unk_id() for word in starts)
