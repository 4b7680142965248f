"""A model's card beside a live fairseq task: checking the one against the other, and filling it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fairseq import utils

from fairseq_moe.checkpoints.card import KEY, Card
from fairseq_moe.errors import InputError, SettingError, flag
from fairseq_moe.text.dictionaries import Dictionaries, advice_on_data, first_difference, has_grown
from fairseq_moe.text.languages import Languages
from fairseq_moe.text.pieces import Tokeniser


def flags_of(task: Any) -> dict[str, Any]:
    """With the languages that the task has worked out for itself."""
    if hasattr(task, "data_manager"):
        return vars(task.args) | {"langs": task.langs, "lang_pairs": task.lang_pairs}
    settings = task.cfg if task.cfg is not None else getattr(task, "args", None)
    keys = "data", "source_lang", "target_lang", "langs", "task", "prepend_bos"
    return {key: getattr(settings, key, None) for key in keys}


def data_folders(flags: dict[str, Any]) -> list[Path]:
    return [Path(path) for path in utils.split_paths(str(flags.get("data") or "")) if path]


def pairs_in(*folders: Path) -> list[str]:
    """Like "en-de", of their binarised files."""
    return sorted(
        {path.name.split(".")[1] for each in folders for path in each.glob("*.*-*.*.idx")}
    )


def tokeniser_for(card: Card | None, flags: dict[str, Any]) -> Tokeniser | None:
    """The model's own or, for one that has none, that of the data."""
    found = map(Tokeniser.of_folder, data_folders(flags)[:1])
    return (card and card.tokeniser) or next(found, None)


def loaded_card(task: Any) -> Card | None:
    """That of the checkpoint which fairseq is loading with this task."""
    plain = task.state_dict().get(KEY)
    return plain and Card.from_plain(plain)


def require_fit(card: Card, task: Any) -> None:
    """Refuse a task whose dictionaries are not the model's."""
    if card.dictionaries is None:
        return
    flags = flags_of(task)
    for side, data, model in zip(
        Dictionaries._fields, _dictionaries(task), card.dictionaries, strict=True
    ):
        path = in_folder = _dictionary_in_folder(task, side)
        difference = first_difference(data, model)
        if named := flags.get("fixed_dictionary") or flags.get(f"{side}_dict"):
            if difference:
                path = named
            elif in_folder.is_file():  # The task has not read it, but the data was binarised by it.
                words = tuple(task.load_dictionary(str(in_folder)).symbols)
                real = len([word for word in words if not word.startswith("madeupword")])
                difference = first_difference(words[:real], model[:real])
        if difference:
            raise InputError(
                f"the dictionary {path} is not the model's: {difference}; "
                f"{advice_on_data(has_grown(data, model))}."
            )


def require_languages(card: Card, task: Any) -> None:
    """Refuse to run a model in a direction, or with tags, that it has not learnt."""
    flags, saved = flags_of(task), card.languages
    if (used := Languages.of(flags).tags) and saved.tags:
        for name in ("encoder_langtok", "decoder_langtok", "lang_tok_replacing_bos_eos"):
            if (said := getattr(used, name)) != (trained := getattr(saved.tags, name)):
                raise SettingError(
                    f"the model was trained with {flag(name)} {trained}, not {said}."
                )
    if saved.are_known and flags["source_lang"] and flags["target_lang"]:
        saved.direction(flags["source_lang"], flags["target_lang"])


def described_by(task: Any, card: Card) -> Card:
    """`card`, with what it lacks taken from a task that fits it."""
    require_fit(card, task)
    flags = flags_of(task)
    _require_one_dictionary(data_folders(flags))
    for folder in data_folders(flags)[:1]:
        card = card.with_tokenisers_of(folder)
    return replace(card, dictionaries=_dictionaries(task))


def trained_on(task: Any, card: Card) -> Card:
    languages = Languages.of(flags_of(task)).trained_after(card.languages)
    return replace(described_by(task, card), languages=languages)


def wordless_ids(task: Any) -> list[int]:
    """The source symbols of a blank line: padding, its end, and any language tag."""
    words, tags = task.source_dictionary, Languages.of(flags_of(task)).tags
    symbols = map(tags.symbol, tags.langs) if tags and tags.langs else ()
    return [words.pad(), words.eos(), *map(words.index, symbols)]


def _dictionaries(task: Any) -> Dictionaries:
    return Dictionaries(
        tuple(task.source_dictionary.symbols), tuple(task.target_dictionary.symbols)
    )


def _dictionary_in_folder(task: Any, side: str) -> Path:
    flags = flags_of(task)
    language = flags[f"{side}_lang"] or getattr(task, f"{side}_langs", [None])[0]
    return Path(*data_folders(flags)[:1], f"dict.{language}.txt" if language else "dict.txt")


def _require_one_dictionary(folders: list[Path]) -> None:
    """fairseq reads each shard of the data with the first one's dictionaries."""

    def symbols(path: Path) -> list[bytes]:
        return [line.rpartition(b" ")[0] for line in path.read_bytes().splitlines()]

    for other in (path for folder in folders[1:] for path in folder.glob("dict*.txt")):
        if (first := folders[0] / other.name).is_file() and symbols(first) != symbols(other):
            raise InputError(f"the dictionary {other} is not {first}; binarise both with one.")
