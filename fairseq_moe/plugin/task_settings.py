"""Gives a task the languages, tags and dictionaries of a checkpoint, where its flags do not."""

import atexit
import logging
import shutil
from dataclasses import asdict
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from fairseq.data.data_utils import infer_language_pair

from fairseq_moe.checkpoints.card import Card
from fairseq_moe.errors import SettingError, flag
from fairseq_moe.plugin.cards import data_folders
from fairseq_moe.text.languages import Languages, Tags

MULTILINGUAL = "translation_multi_simple_epoch"
DICTIONARY_FLAGS = ("fixed_dictionary", "source_dict", "target_dict")

logger = logging.getLogger(__name__)

Flags = dict[str, Any]


def for_training(flags: Flags, languages: Languages) -> Flags:
    """The changes to a task's `flags` for going on from a model of these languages."""
    if _task_name(flags) != MULTILINGUAL:
        return _trained_pair(flags, languages)
    if languages.tags is None:
        return {}
    changes, conflicts = _tags(flags, languages)
    for name, (said, saved) in conflicts.items():
        logger.info("%s changes from %s to %s", flag(name), saved, said)
    langs = (flags | changes).get("langs")
    named = {name for pair in Languages.of(flags | changes).pairs for name in pair.split("-")}
    if langs and (unknown := named - set(langs)):
        raise SettingError(
            f"--lang-pairs names {min(unknown)}, for which the model has no tag; "
            f"use {', '.join(langs)}."
        )
    return changes


def for_decoding(flags: Flags, languages: Languages, needs_pair: bool) -> Flags:
    """The changes to a task's `flags` for running a model of these languages as it was trained."""
    multilingual = _task_name(flags) == MULTILINGUAL
    if languages.tags and not multilingual:
        raise SettingError(f"the model was trained with --task {MULTILINGUAL}; drop --task.")
    changes, conflicts = _tags(flags, languages) if languages.tags else ({}, {})
    for name, (said, saved) in conflicts.items():
        raise SettingError(f"the model was trained with {flag(name)} {saved}, not {said}; drop it.")
    source, target = flags.get("source_lang"), flags.get("target_lang")
    if not multilingual and not (source or target):
        source, target = _trained_pair(flags, languages).values() or _pair_of_the_data(flags)
    if languages.pairs and (source or target or needs_pair):
        changes["source_lang"], changes["target_lang"] = languages.direction(source, target)
    return changes


def for_own_dictionaries(flags: Flags, card: Card) -> Flags:
    """The changes that make a task read the model's dictionaries, if it has no others."""
    changes: Flags = {
        name: None
        for name in DICTIONARY_FLAGS
        if flags.get(name) and not Path(flags[name]).exists()
    }
    named = any((flags | changes).get(name) for name in DICTIONARY_FLAGS)
    if named or _has_dictionaries(flags) or not (card.dictionaries and card.languages.pairs):
        return changes
    if card.languages.tags is None:
        return {"data": str(_folder(card, flags["source_lang"], flags["target_lang"]))}
    folder = _folder(card, "source", "target")
    paths = {f"{side}_dict": str(folder / f"dict.{side}.txt") for side in ("source", "target")}
    return changes | paths | {"data": flags.get("data") or str(folder)}


@cache
def _folder(card: Card, source: str, target: str) -> Path:
    folder = Path(mkdtemp(prefix="fairseq-moe-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    card.write_folder(folder, source, target)
    return folder


def _task_name(flags: Flags) -> str | None:
    return flags.get("task") or flags.get("_name")


def _has_dictionaries(flags: Flags) -> bool:
    return any(any(folder.glob("dict.*.txt")) for folder in data_folders(flags)[:1])


def _pair_of_the_data(flags: Flags) -> tuple[str | None, str | None]:
    return infer_language_pair(data_folders(flags)[0]) if _has_dictionaries(flags) else (None, None)


def _trained_pair(flags: Flags, languages: Languages) -> Flags:
    """A bilingual model's, unless the flags or the data have other languages."""
    if flags.get("source_lang") or flags.get("target_lang") or len(languages.pairs) != 1:
        return {}
    source, target = languages.direction(None, None)
    paths = (Path(*data_folders(flags)[:1], f"dict.{name}.txt") for name in (source, target))
    if _has_dictionaries(flags) and not all(map(Path.is_file, paths)):
        return {}
    return {"source_lang": source, "target_lang": target}


def _tags(flags: Flags, languages: Languages) -> tuple[Flags, dict[str, tuple[Any, Any]]]:
    """The unsaid flags with the model's values, and each said one that differs: said, saved."""
    assert languages.tags
    changes, conflicts = {"lang_pairs": flags.get("lang_pairs") or ",".join(languages.pairs)}, {}
    said, unsaid = asdict(Tags.of(flags, ())), asdict(Tags(()))
    for name, saved in asdict(languages.tags).items():
        if said[name] == unsaid[name]:
            changes[name] = list(saved) if isinstance(saved, tuple) else saved
        elif said[name] != saved and name != "langs":  # The dictionaries are compared later.
            conflicts[name] = said[name], saved
    return changes, conflicts
