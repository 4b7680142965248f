"""Raw text to a model's ids and back."""

from functools import cached_property
from typing import NamedTuple

from fairseq_moe.text.dictionaries import SPECIAL_SYMBOLS, Symbols
from fairseq_moe.text.languages import Tags
from fairseq_moe.text.pieces import WORD_START, Tokeniser, join_pieces

BOS, PAD, EOS, UNK = range(len(SPECIAL_SYMBOLS))


class Coder:
    """For one side. A dictionary need not be in the order of its tokeniser."""

    def __init__(self, tokeniser: Tokeniser, symbols: Symbols, tags: Tags | None = None) -> None:
        self.tokeniser, self.symbols, self.tags = tokeniser, symbols, tags

    @cached_property
    def ids(self) -> dict[str, int]:
        return {symbol: index for index, symbol in enumerate(self.symbols)}

    @cached_property
    def _id_of_piece(self) -> list[int]:
        return [self.ids.get(piece, UNK) for piece in self.tokeniser.pieces]

    @cached_property
    def _markers(self) -> set[int]:
        tags = self.tags
        symbols = map(tags.symbol, tags.langs) if tags and tags.langs else ()
        return {BOS, EOS, *(self.ids[symbol] for symbol in symbols)}

    def encode(self, lines: list[str]) -> list[list[int]]:
        """With no end of the sentence."""
        own, unknown = self._id_of_piece, self.tokeniser.processor.unk_id()
        return [
            self._by_text(line) if unknown in pieces else [own[piece] for piece in pieces]
            for line, pieces in zip(lines, self.tokeniser.encode(lines), strict=True)
        ]

    def _by_text(self, line: str) -> list[int]:
        """The dictionary may have characters that the tokeniser lacks."""
        pieces = self.tokeniser.encode([line], out_type=str)[0]
        return [self.ids.get(piece, UNK) for piece in pieces]

    def decode(self, ids: list[int]) -> str:
        words = (self.symbols[index] for index in ids if index not in self._markers)
        return join_pieces(" ".join(words))

    def in_parts(self, ids: list[int], longest: int) -> list[list[int]]:
        """Each has at most `longest` ids, and ends between words where it can."""
        parts, start = [], 0
        while len(ids) - start > longest:
            ends = range(start + longest, start + longest // 2, -1)
            starts_word = (end for end in ends if self.symbols[ids[end]].startswith(WORD_START))
            end = next(starts_word, start + longest)
            parts.append(ids[start:end])
            start = end
        return [*parts, ids[start:]]


class Markers(NamedTuple):
    """The ids around a sentence's own, as fairseq's translation tasks place them."""

    source_start: tuple[int, ...] = ()
    source_end: tuple[int, ...] = (EOS,)
    target_start: int = EOS
    forced: tuple[int, ...] = ()
    """The first words of each translation."""

    @classmethod
    def of(
        cls, tags: Tags | None, source: str, target: str, coders: tuple[Coder, Coder]
    ) -> "Markers":
        if tags is None:
            return cls()
        named = {"src": source, "tgt": target}.get(tags.encoder_langtok or "")
        source_tag = (coders[0].ids[tags.symbol(named)],) if named else ()
        target_tag = (coders[1].ids[tags.symbol(target)],) if tags.decoder_langtok else ()
        if tags.lang_tok_replacing_bos_eos:
            end = (EOS, *source_tag) if tags.lang_tok_after_eos else source_tag or (EOS,)
            return cls((), end, (*target_tag, EOS)[0])
        return cls(source_tag, forced=target_tag)

    def source(self, ids: list[int]) -> list[int]:
        return [*self.source_start, *ids, *self.source_end]
