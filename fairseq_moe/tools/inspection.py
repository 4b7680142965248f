"""Runs a checkpoint over a data folder, on the CPU."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fairseq import models, tasks
from torch import Tensor
from tqdm import tqdm

from fairseq_moe.checkpoints.data_paths import trained_folder
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.fitting import require_vocabulary_size
from fairseq_moe.errors import InputError
from fairseq_moe.moe import MoELayer, Routing
from fairseq_moe.plugin.cards import described_by, flags_of, require_fit
from fairseq_moe.text.languages import Languages
from fairseq_moe.tools.model_settings import complete_flags, default_arguments

MAX_TOKENS = 4096


def language_pairs(checkpoint: Checkpoint, data: Path) -> list[str]:
    """Those that it was trained on or, for a model that names none, those of the data."""
    if not checkpoint.has_encoder:
        return ["text"]
    found = sorted({path.name.split(".")[1] for path in data.glob("*.*-*.*.idx")})
    return list(checkpoint.card.languages.pairs) or found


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


def complete_card(checkpoint: Checkpoint, data: Path | None, say: bool = True) -> None:
    """Add what the card lacks from `data` or, failing that, from the folder it was trained on."""
    card, saved = checkpoint.card, checkpoint.card.languages
    if data is not None:
        task = open_task(checkpoint, data)
        found = Languages.of(flags_of(task))
        if saved.pairs and not (saved.tags and saved.tags.langs is None):
            found = saved
        languages = replace(found, pairs=saved.pairs or found.pairs)
        checkpoint.card = replace(described_by(task, card), languages=languages)
    elif not card.dictionaries and (folder := trained_folder(checkpoint)):
        with suppress(InputError, OSError):
            complete_card(checkpoint, folder)
        if say and checkpoint.card.dictionaries:
            note = f"note: the dictionaries come from {folder}; --data names another folder."
            print(note, file=sys.stderr)


class Record(NamedTuple):
    """One MoE layer's part in one batch."""

    name: str
    layer: MoELayer
    language: str
    vocabulary: list[str]
    ids: Tensor
    sentences: Tensor
    tokens: Tensor
    routing: Routing


@torch.no_grad()
def records(checkpoint: Checkpoint, data: Path, subset: str, pair: str | None) -> Iterator[Record]:
    """With the references as the decoder's input. `pair` is like "en-de"; None is every pair."""
    args = Namespace(**complete_flags(checkpoint))
    model = models.build_model(args, open_task(checkpoint, data, pair)).eval()
    model.load_state_dict(dict(checkpoint.weights))
    layers, seen = model.moe_layers(), {}
    for layer in layers.values():
        layer.register_forward_pre_hook(lambda module, inputs: seen.update({module: inputs[0]}))

    for language in [pair] if pair else language_pairs(checkpoint, data):
        for sample in _batches(open_task(checkpoint, data, language), subset, model, language):
            inputs = sample["net_input"]
            for name, routing in model(**inputs, score=lambda *_: None)[1]["routings"].items():
                side, layer = name.partition(".")[0], layers[name]
                words, ids = model.stacks()[side].dictionary, inputs["src_tokens"]
                if side == "decoder":
                    ids = inputs.get("prev_output_tokens", ids)
                real = ids != words.pad()
                yield Record(
                    name,
                    layer,
                    language,
                    words.symbols,
                    ids[real],
                    real.nonzero()[:, 0],
                    seen[layer],
                    routing,
                )


def _batches(task: Any, subset: str, model: Any, language: str) -> Any:
    warnings.filterwarnings("ignore", ".*pin_memory")  # fairseq always asks for it.
    task.load_dataset(subset)
    batches = task.get_batch_iterator(
        task.dataset(subset),
        MAX_TOKENS,
        max_positions=model.max_positions(),
        ignore_invalid_inputs=True,
    )
    if batches.first_batch["target"] is None:
        raise InputError(
            f"the {subset} set of {language} has no references; choose another --subset."
        )
    return tqdm(batches.next_epoch_itr(shuffle=False), desc=language, disable=None)
