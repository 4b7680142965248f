"""The card: what a checkpoint says about itself, beside its weights and fairseq's settings."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from fairseq_moe.errors import InputError
from fairseq_moe.text.dictionaries import MARKER, Dictionaries, write_dictionary
from fairseq_moe.text.languages import Languages
from fairseq_moe.text.pieces import PIECES_FILE, Tokeniser

# In a checkpoint's "task_state", which fairseq saves, and hands to the task before it builds a model.
KEY = "fairseq_moe"
FORMAT = 3
ALL_TARGETS = "all-targets"
OTHER_PIECES = "pieces-for-"
UNKNOWN_RUN = "some run"
"""How the lineage starts for a checkpoint that was saved with none."""


@dataclass(frozen=True)
class Card:
    lineage: tuple[str, ...] = field(default_factory=lambda: (uuid4().hex,))
    """The run that it descends from, then each edit that has rearranged its weights since."""
    languages: Languages = field(default_factory=Languages)
    dictionaries: Dictionaries | None = field(default=None, repr=False)
    tokeniser: Tokeniser | None = None
    other_tokenisers: tuple[tuple[str, Tokeniser], ...] = ()
    """For a language that has its own, by its name, or for `ALL_TARGETS`."""

    def tokeniser_of(self, language: str | None, is_target: bool = False) -> Tokeniser | None:
        others = dict(self.other_tokenisers)
        of_the_side = others.get(ALL_TARGETS) if is_target else None
        return others.get(language or "") or of_the_side or self.tokeniser

    def edited(self, how: str) -> "Card":
        return replace(self, lineage=(*self.lineage, how))

    def require_fitting_tokeniser(self, subject: object) -> None:
        """Another one would turn words into <unk>. A dictionary may add some rare characters."""
        if self.tokeniser is None:
            return
        # Marian's dictionary has many words that are no pieces.
        if ALL_TARGETS in dict(self.other_tokenisers):
            return
        pieces = set(self.tokeniser.pieces).union(*(own.pieces for _, own in self.other_tokenisers))
        for symbols in self.dictionaries or ():
            others = (s for s in symbols if s not in pieces and len(s) > 1)
            if (count := sum(not MARKER.fullmatch(s) for s in others)) > len(symbols) / 50:
                raise InputError(
                    f"the {PIECES_FILE} of {subject} lacks {count:,} of the model's "
                    f"{len(symbols):,} pieces; use the one that the model was trained with."
                )

    def to_plain(self) -> dict[str, Any]:
        # One string a dictionary, since the safe unpickler is slow for each object.
        texts = {symbols: "\n".join(symbols) for symbols in self.dictionaries or ()}
        return {
            "format": FORMAT,
            "lineage": self.lineage,
            "languages": asdict(self.languages),
            "dictionaries": self.dictionaries and [texts[side] for side in self.dictionaries],
            "tokeniser": self.tokeniser and asdict(self.tokeniser),
            "other_tokenisers": {name: asdict(own) for name, own in self.other_tokenisers},
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Card":
        texts = plain["dictionaries"]
        return cls(
            plain["lineage"],
            Languages.from_plain(plain["languages"]),
            texts and Dictionaries(*(tuple(text.split("\n")) for text in texts)),
            plain["tokeniser"] and Tokeniser(**plain["tokeniser"]),
            tuple((name, Tokeniser(**own)) for name, own in plain["other_tokenisers"].items()),
        )

    def write_folder(self, folder: Path, *dictionary_names: str) -> None:
        """A data folder with no sentences in it. The names are the source's, then the target's."""
        for name, symbols in zip(dictionary_names, self.dictionaries or (), strict=False):
            write_dictionary(symbols, folder / name)
        if self.tokeniser:
            (folder / PIECES_FILE).write_bytes(self.tokeniser.model)
        for name, own in self.other_tokenisers:
            (folder / f"{OTHER_PIECES}{name}.model").write_bytes(own.model)

    def with_tokenisers_of(self, folder: Path) -> "Card":
        """The reverse of `write_folder`, for a card that has none."""
        if self.tokeniser:
            return self
        paths = sorted(folder.glob(f"{OTHER_PIECES}*.model"))
        others = ((path.stem.removeprefix(OTHER_PIECES), Tokeniser.read(path)) for path in paths)
        return replace(self, tokeniser=Tokeniser.of_folder(folder), other_tokenisers=tuple(others))
