"""Translates any number of sentences, as ids, in batches of similar length."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from fairseq_moe.errors import not_a_number
from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.search.beam import beam_search
from fairseq_moe.search.decoding import EnsembleDecoding, ModelDecoding
from fairseq_moe.search.rules import SearchOptions
from fairseq_moe.text.coding import EOS, PAD, UNK, Markers
from fairseq_moe.transformer.model import Transformer

# In a batch: hypotheses, and hypotheses times the length of their sources.
CPU_BATCH, GPU_BATCH = (640, 16_000), (2560, 64_000)
MOST_LOGITS = 2**27


class Request(NamedTuple):
    markers: Markers
    language: int | None
    """For routing by language: the target's place in the list of them."""
    beam: int


class Translation(NamedTuple):
    place: int
    ids: list[int]
    was_cut: bool


def length_limit(model: Transformer, source_length: int) -> int:
    """Three times the source, in whole hundreds, so that neighbours can share a batch.

    It is never below fairseq's default of 200.
    """
    wanted = max(200, 100 * math.ceil(3 * source_length / 100))
    return min(wanted, model.config.decoder.max_length - 1)


def batches(model: Transformer, sentences: list[list[int]], beam: int) -> Iterator[list[int]]:
    """Places in `sentences`. The longest come first, so that memory peaks at once."""
    rows, tokens = CPU_BATCH if model.decoder.embed_tokens.weight.is_cpu else GPU_BATCH
    rows = min(rows, MOST_LOGITS // model.config.output_size)
    order = sorted(range(len(sentences)), key=lambda place: -len(sentences[place]))
    for _, group in groupby(order, lambda place: length_limit(model, len(sentences[place]))):
        places, start = list(group), 0
        while start < len(places):
            size = max(1, min(rows, tokens // (len(sentences[places[start]]) + 1)) // beam)
            yield places[start : start + size]
            start += size


@torch.inference_mode()
def translate_batch(
    model: Transformer, sentences: list[list[int]], places: list[int], request: Request
) -> list[Translation]:
    (markers, language, beam), count = request, len(places)
    device, longest = model.decoder.embed_tokens.weight.device, len(sentences[places[0]])
    source = np.full((count, len(markers.source_start) + longest + 1), PAD)
    for row, place in zip(source, places, strict=True):
        ids = [*markers.source_start, *sentences[place], markers.source_end]
        row[: len(ids)] = ids

    def each(value: int | tuple[int, ...]) -> torch.Tensor:
        return on_device(np.array([value] * count, np.int64), device)

    limit = length_limit(model, longest)
    options = SearchOptions(beam, PAD, UNK, EOS, 1, limit, 1, 0, 0)
    languages = None if language is None else each(language)
    decoding = EnsembleDecoding(
        [ModelDecoding(model, on_device(source, device), beam, languages)], 1
    )
    finished = beam_search(decoding, each(markers.target_start), each(markers.forced), options)
    if not all(best := finished.best(options.length_penalty)):
        raise not_a_number()
    return [
        Translation(place, ids, len(ids) > limit) for place, ids in zip(places, best, strict=True)
    ]
