"""Opens a data folder as a checkpoint's task reads it."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fairseq import tasks

from fairseq_moe.checkpoints.data_paths import trained_folder
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.fitting import require_vocabulary_size
from fairseq_moe.errors import InputError
from fairseq_moe.plugin.cards import described_by, flags_of, pairs_in, require_fit
from fairseq_moe.text.languages import Languages
from fairseq_moe.tools.model_settings import default_arguments


def language_pairs(checkpoint: Checkpoint, data: Path) -> list[str]:
    """Those that it was trained on or, for a model that names none, those of the data."""
    if not checkpoint.has_encoder:
        return ["text"]
    return list(checkpoint.card.languages.pairs) or pairs_in(data)


def open_task(checkpoint: Checkpoint, data: Path, pair: str | None = None) -> Any:
    """The task for one language pair, by default the first, with dictionaries that fit."""
    if not data.is_dir() or not (pairs := language_pairs(checkpoint, data)):
        raise InputError(
            f"{data} is no data folder; give --data the output of `prepare` or fairseq-preprocess."
        )
    if pair and pair not in pairs:
        raise InputError(f"the model does not translate {pair}; choose from {', '.join(pairs)}.")
    args = default_arguments(checkpoint, data)
    if checkpoint.has_encoder:
        args.source_lang, args.target_lang = (pair or pairs[0]).split("-", 1)
    task = tasks.setup_task(args)
    require_fit(checkpoint.card, task)
    for side, words in (("encoder", task.source_dictionary), ("decoder", task.target_dictionary)):
        require_vocabulary_size(checkpoint.weights, side, len(words.symbols))
    return task


def complete_card(
    checkpoint: Checkpoint, data: Path | None, say: bool = True, pair: str | None = None
) -> None:
    """Add what the card lacks from `data` or, failing that, from the folder it was trained on."""
    card, saved = checkpoint.card, checkpoint.card.languages
    if data is not None:
        task = open_task(checkpoint, data, pair)
        found = Languages.of(flags_of(task))
        if saved.are_known and not (saved.tags and saved.tags.langs is None):
            found = saved
        languages = replace(found, pairs=saved.pairs or found.pairs)
        checkpoint.card = replace(described_by(task, card), languages=languages)
    elif not card.dictionaries and (folder := trained_folder(checkpoint)):
        with suppress(InputError, OSError):
            complete_card(checkpoint, folder)
        if say and checkpoint.card.dictionaries:
            note = f"note: the dictionaries come from {folder}; --data names another folder."
            print(note, file=sys.stderr)
