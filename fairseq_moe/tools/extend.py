"""`fairseq-moe extend`."""

from dataclasses import replace
from pathlib import Path

from fairseq_moe.checkpoints.card import Card
from fairseq_moe.checkpoints.coders import Coders
from fairseq_moe.checkpoints.data_paths import FILE_FLAGS
from fairseq_moe.checkpoints.file import Checkpoint, int8_if_it_is
from fairseq_moe.checkpoints.words import Relatives, add_words
from fairseq_moe.errors import SettingError
from fairseq_moe.text.coding import UNK, Coder
from fairseq_moe.text.dictionaries import SPECIAL_SYMBOLS
from fairseq_moe.text.languages import Tags, listed, spelt_for_fairseq, split_names
from fairseq_moe.text.parallel import balanced_lines, count_lines, files_in
from fairseq_moe.text.pieces import BYTE_PIECES, WORD_START, Tokeniser
from fairseq_moe.tools.inputs import inputs_of
from fairseq_moe.tools.output import new_output

PIECES = 4000


def extend(
    checkpoint: Path,
    languages: list[str],
    output: Path,
    trainpref: str | None = None,
    vocab_size: int | None = None,
    like: str | None = None,
    force: bool = False,
) -> None:
    """Give each language a tag and, from its text, a tokeniser that no other language uses."""
    names = list(dict.fromkeys(map(spelt_for_fairseq, split_names(languages))))
    if not names or (vocab_size is not None and not trainpref):
        raise SettingError("give --languages, and --trainpref if you give --vocab-size.")
    texts = {name: files_in(name, trainpref) for name in names if trainpref}
    inputs = [path for paths in texts.values() for path in paths]
    with new_output(output, force, *inputs, *inputs_of([checkpoint], None)) as draft:
        model = Checkpoint.read(checkpoint, widen_experts=False)
        coders, card = Coders(model), model.card
        _require_new(card, names, bool(texts), like)
        size = PIECES if vocab_size is None else vocab_size
        learnt = {
            name: Tokeniser.learn(balanced_lines({name: {p: count_lines(p) for p in paths}}), size)
            for name, paths in texts.items()
        }
        tags = card.languages.tags
        new = [
            _tags(coder, tags, names, like) | _pieces(coder, list(learnt.values()))
            for coder in coders.of(like or "", like or "")
        ]
        add_words(model, new)
        model.card = _with_languages(model.card, names, learnt).edited(f"extended with {names}")
        _forget_the_old_vocabulary(model)
        model.write(draft, int8_if_it_is(checkpoint))
    print(f"{output}: {len(coders.dictionaries.target):,} old pieces, and {len(new[1]):,} new ones")


def _require_new(card: Card, names: list[str], has_text: bool, like: str | None) -> None:
    tags = card.languages.tags
    if not (tags or has_text):
        raise SettingError(
            "this model has no language tags, so only pieces can be added; give --trainpref."
        )
    known = [
        *(tags.langs or () if tags else ()),
        *(name for pair in card.languages.directions for name in pair),
    ]
    for name in (name for name in names if name in known or name in dict(card.other_tokenisers)):
        raise SettingError(f"the model has {name} already; drop it from --languages.")
    if like and not (tags and like in known):
        choices = f"use {listed(tags.langs or (), like)}" if tags else "drop it"
        raise SettingError(f"the model has no tag for --like {like}; {choices}.")


def _tags(coder: Coder, tags: Tags | None, names: list[str], like: str | None) -> Relatives:
    if tags is None:
        return {}
    related = [coder.ids[tags.symbol(name)] for name in ([like] if like else tags.langs or ())]
    return {symbol: related for symbol in map(tags.symbol, names) if symbol not in coder.ids}


def _pieces(coder: Coder, tokenisers: list[Tokeniser]) -> Relatives:
    """Each is like the old pieces that spell it."""
    pieces = (piece for each in tokenisers for piece in each.pieces[len(SPECIAL_SYMBOLS) :])
    new = [piece for piece in dict.fromkeys(pieces) if piece not in coder.ids]
    texts = ["" if BYTE_PIECES.fullmatch(piece) else piece.lstrip(WORD_START) for piece in new]
    lone_start = coder.ids.get(WORD_START)
    return {
        piece: [index for index in ids if index != lone_start] or [UNK]
        for piece, ids in zip(new, coder.encode(texts), strict=True)
    }


def _with_languages(card: Card, names: list[str], learnt: dict[str, Tokeniser]) -> Card:
    """They become targets once they have been trained."""
    tags = card.languages.tags
    tags = tags and replace(tags, langs=(*(tags.langs or ()), *names))
    others = *card.other_tokenisers, *learnt.items()
    return replace(card, languages=replace(card.languages, tags=tags), other_tokenisers=others)


def _forget_the_old_vocabulary(model: Checkpoint) -> None:
    """The card holds what these files did."""
    task, tags = model.settings("task"), model.card.languages.tags
    task |= {name: None for name in FILE_FLAGS if task.get(name)} | {"data": "."}
    if tags:
        task["langs"] = (
            ",".join(tags.langs or ())
            if isinstance(task.get("langs"), str)
            else list(tags.langs or ())
        )
