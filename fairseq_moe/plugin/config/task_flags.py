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
from fairseq_moe.checkpoints.data_paths import DICTIONARY_FLAGS, named_files
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import InputError, SettingError, flag
from fairseq_moe.flags.declared import Flags
from fairseq_moe.plugin.cards import data_folders, pairs_in
from fairseq_moe.text.languages import MBART_TASKS, Languages, Tags, listed, task_name

MULTILINGUAL = "translation_multi_simple_epoch"

logger = logging.getLogger(__name__)


def for_training(flags: Flags, checkpoint: Checkpoint) -> Flags:
    """The changes to a task's `flags` for going on from a checkpoint."""
    languages = checkpoint.card.languages
    if task_name(flags) != MULTILINGUAL:
        return _trained_pair(flags, languages) | _mbart_languages(flags, languages)
    if languages.tags is None:
        return {}
    if not (flags.get("lang_pairs") or languages.pairs):
        raise SettingError("give --lang-pairs, the directions to train, such as en-de,de-en.")
    changes = _files(flags, checkpoint)
    tags, conflicts = _tags(flags | changes, languages)
    for name, (said, saved) in conflicts.items():
        logger.info("%s changes from %s to %s", flag(name), saved, said)
    complete = flags | changes | tags
    named = {name for pair in Languages.of(complete).pairs for name in pair.split("-")}
    if (langs := tags.get("langs")) and (new := sorted(named - set(langs))):
        # A dictionary of its own may hold tags that training has not used yet.
        if not any(map(complete.get, DICTIONARY_FLAGS)):
            raise SettingError(
                f"--lang-pairs names {new[0]}, for which the model has no tag; "
                f"use {listed(langs, new[0])}, or add it with `fairseq-moe extend`."
            )
        tags["langs"] = langs + new
    return changes | tags


def for_decoding(flags: Flags, checkpoint: Checkpoint, needs_pair: bool) -> Flags:
    """The changes to a task's `flags` for running a checkpoint as it was trained."""
    languages, changes = checkpoint.card.languages, {}
    source, target = flags.get("source_lang"), flags.get("target_lang")
    if task_name(flags) != MULTILINGUAL:
        changes = _mbart_languages(flags, languages)
        if languages.tags and not changes:
            raise SettingError(f"the model was trained with --task {MULTILINGUAL}; drop --task.")
        if not (source or target):
            source, target = _trained_pair(flags, languages).values() or _pair_of_the_data(flags)
    elif languages.tags:
        changes = _files(flags, checkpoint)
        if not (languages.pairs or flags.get("lang_pairs") or source or target):
            changes["lang_pairs"] = ",".join(pairs_in(*data_folders(flags)[:1]))
        changes |= _tags(flags | changes, languages)[0]  # The model refuses tags that conflict.
    if languages.are_known and (source or target or needs_pair):
        changes["source_lang"], changes["target_lang"] = languages.direction(source, target)
    return changes


def for_own_dictionaries(flags: Flags, card: Card) -> Flags:
    """The changes that make a task read the model's dictionaries, if it has no others."""
    if any(map(flags.get, DICTIONARY_FLAGS)) or _has_dictionaries(flags):
        return {}
    if not card.dictionaries:
        raise InputError(
            f"the checkpoint does not hold its dictionaries, and nor does {flags.get('data')}; "
            "give the data folder that it was trained on."
        )
    if not card.languages.are_known:  # Tasks of one language, such as language_modeling.
        return {"data": str(_folder(card, "dict.txt"))}
    if task_name(flags) != MULTILINGUAL:
        names = (f"dict.{flags[f'{side}_lang']}.txt" for side in ("source", "target"))
        return {"data": str(_folder(card, *names))}
    folder = _folder(card, "source", "target")
    paths = {f"{side}_dict": str(folder / side) for side in ("source", "target")}
    return paths | {"data": flags.get("data") or str(folder)}


@cache
def _folder(card: Card, *dictionary_names: str) -> Path:
    folder = Path(mkdtemp(prefix="fairseq-moe-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    card.write_folder(folder, *dictionary_names)
    return folder


def _has_dictionaries(flags: Flags) -> bool:
    return any(any(folder.glob("dict*.txt")) for folder in data_folders(flags)[:1])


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


def _mbart_languages(flags: Flags, languages: Languages) -> Flags:
    """For mBART's own task, if the model has its tags."""
    tags = languages.tags
    if task_name(flags) not in MBART_TASKS or not tags or tags != Tags.of_mbart(tags.langs or ()):
        return {}
    return {"langs": flags.get("langs") or ",".join(tags.langs or ())}


def _files(flags: Flags, checkpoint: Checkpoint) -> Flags:
    """The files that the checkpoint's task read, where `flags` name none in their place."""
    found, tags = (
        named_files(checkpoint, next(iter(data_folders(flags)), None)),
        checkpoint.card.languages.tags,
    )
    languages = found.pop("lang_dict", None)
    changes: Flags = {} if any(map(flags.get, DICTIONARY_FLAGS)) else found
    if (tags and tags.langs) or flags.get("langs") or flags.get("lang_dict"):
        return changes
    if languages is None:
        raise SettingError("the checkpoint does not hold its list of languages; give --lang-dict.")
    return changes | {"lang_dict": languages}


def _tags(flags: Flags, languages: Languages) -> tuple[Flags, dict[str, tuple[Any, Any]]]:
    """The unsaid flags with the model's values, and each said one that differs: said, saved."""
    assert languages.tags
    changes, conflicts = {"lang_pairs": flags.get("lang_pairs") or languages.some_pairs}, {}
    said, unsaid = asdict(Tags.of(flags, ())), asdict(Tags(()))
    for name, saved in asdict(languages.tags).items():
        if said[name] == unsaid[name]:
            changes[name] = list(saved) if isinstance(saved, tuple) else saved
        elif said[name] != saved and name != "langs":  # The dictionaries are compared later.
            conflicts[name] = said[name], saved
    return changes, conflicts
