"""How a model reads and writes raw text."""

from functools import cache

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import InputError
from fairseq_moe.text.coding import Coder
from fairseq_moe.text.dictionaries import Dictionaries


class Coders:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """It refuses a model that cannot."""
        self._card, path = checkpoint.card, checkpoint.path
        if not checkpoint.has_encoder:
            raise InputError(f"{path} is a language model, which does not translate.")
        if not self._card.dictionaries:
            raise InputError(
                f"{path} does not hold its dictionaries; add them with `fairseq-moe pack --data`."
            )
        if not self._card.tokeniser:
            raise InputError(
                f"{path} has no SentencePiece tokeniser; add its sentencepiece.bpe.model with "
                "`fairseq-moe pack --data`, or use fairseq-interactive with your own --bpe."
            )
        self._card.require_fitting_tokeniser(path)
        self.dictionaries: Dictionaries = self._card.dictionaries
        tags, symbols = self._card.languages.tags, self.dictionaries
        self._coder = cache(lambda tokeniser, side: Coder(tokeniser, symbols[side], tags))

    def of(self, source: str, target: str) -> tuple[Coder, Coder]:
        reading, writing = (
            self._coder(self._card.tokeniser_of(language, bool(side)), side)
            for side, language in enumerate((source, target))
        )
        return reading, writing
