"""Runs a checkpoint over sentences and their references, and tells what each MoE layer did."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from fairseq_moe.checkpoints.coders import Coders
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.loading import load_model
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.flags.typed import max_length
from fairseq_moe.moe import MoELayer, Routing
from fairseq_moe.text.coding import PAD, Coder, Markers
from fairseq_moe.text.languages import parse_pairs
from fairseq_moe.text.parallel import ParallelText
from fairseq_moe.tools.inspection import language_pairs, open_task
from fairseq_moe.tools.model_settings import complete_flags
from fairseq_moe.translator import choose_device

MAX_TOKENS = 4096

Row = tuple[list[int], list[int]]
"""The inputs of the encoder and the decoder."""


class Batch(NamedTuple):
    language: str
    """Like "en-de"."""
    source: Tensor | None
    previous: Tensor
    """The decoder's input."""


class Record(NamedTuple):
    """One MoE layer's part in one batch."""

    name: str
    layer: MoELayer
    language: str
    ids: Tensor
    sentences: Tensor
    tokens: Tensor
    routing: Routing


@torch.no_grad()
def records(checkpoint: Checkpoint, batches: Iterable[Batch]) -> Iterator[Record]:
    """On a GPU, if there is one."""
    device, tags = choose_device(None, "fp32"), checkpoint.card.languages.tags
    model = load_model(checkpoint, device, torch.float32, complete_flags(checkpoint))
    layers, seen = model.moe_layers(), {}
    for layer in layers.values():
        layer.register_forward_pre_hook(lambda module, inputs: seen.update({module: inputs[0]}))

    for language, source, previous in batches:
        source = None if source is None else source.to(device)
        previous, targets = previous.to(device), None
        if tags and tags.langs and model.config.decoder.language_tags:
            targets = previous.new_full((len(previous),), tags.langs.index(language.split("-")[1]))
        for name, routing in model.features(source, previous, targets).routings.items():
            ids = previous if source is None or name.startswith("decoder") else source
            real, layer = ids != PAD, layers[name]
            yield Record(
                name, layer, language, ids[real], real.nonzero()[:, 0], seen[layer], routing
            )


def _limits(checkpoint: Checkpoint) -> tuple[int, int]:
    flags = complete_flags(checkpoint)
    return max_length(flags, "encoder"), max_length(flags, "decoder")


def from_data(checkpoint: Checkpoint, data: Path, subset: str, pair: str | None) -> Iterator[Batch]:
    """`pair` is like "en-de". None is every pair."""
    warnings.filterwarnings("ignore", ".*pin_memory")  # fairseq always asks for it.
    limits = _limits(checkpoint)
    for language in [pair] if pair else language_pairs(checkpoint, data):
        task = open_task(checkpoint, data, language)
        task.load_dataset(subset)
        batches = task.get_batch_iterator(
            task.dataset(subset),
            MAX_TOKENS,
            max_positions=limits if checkpoint.has_encoder else limits[1],
            ignore_invalid_inputs=True,
        )
        if batches.first_batch["target"] is None:
            raise InputError(
                f"the {subset} set of {language} has no references; choose another --subset."
            )
        for sample in tqdm(batches.next_epoch_itr(shuffle=False), desc=language, disable=None):
            first, previous = map(sample["net_input"].get, ("src_tokens", "prev_output_tokens"))
            yield Batch(language, *((first, previous) if checkpoint.has_encoder else (None, first)))


def from_text(checkpoint: Checkpoint, prefix: str, pair: str | None) -> Iterator[Batch]:
    """Raw files, named as for `prepare`. All are checked before any is used."""
    coders, languages = Coders(checkpoint), checkpoint.card.languages
    pairs = [
        languages.direction(*each) for each in parse_pairs([pair] if pair else languages.pairs)
    ]
    if not pairs:
        raise SettingError(f"{checkpoint.path} names no directions of its own; give --lang-pair.")
    texts = {each: ParallelText.find(prefix, *each) for each in pairs}
    limits = _limits(checkpoint)
    for each, text in texts.items():
        name, own = "-".join(each), coders.of(*each)
        lines = tqdm(text, name, unit=" lines", disable=None)
        rows = _rows(lines, own, Markers.of(languages.tags, *each, own), limits)
        for batch in _in_batches(rows):
            sources, targets = zip(*batch, strict=True)
            yield Batch(name, _padded(sources), _padded(targets))


def _rows(
    lines: Iterable[tuple[str, str]],
    coders: tuple[Coder, Coder],
    markers: Markers,
    limits: tuple[int, int],
) -> Iterator[Row]:
    """Without the pairs that have an empty side, or are too long."""
    for source_line, target_line in filter(all, lines):
        source = markers.source(coders[0].encode([source_line])[0])
        previous = [markers.target_start, *markers.forced, *coders[1].encode([target_line])[0]]
        if len(source) <= limits[0] and len(previous) <= limits[1]:
            yield source, previous


def _in_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    tokens = 0
    for row in rows:
        batch.append(row)
        if (tokens := tokens + max(map(len, row))) >= MAX_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _padded(sentences: tuple[list[int], ...]) -> Tensor:
    return pad_sequence(list(map(torch.tensor, sentences)), batch_first=True, padding_value=PAD)
