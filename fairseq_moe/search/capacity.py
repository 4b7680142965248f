"""The shapes of the places. There are few, since each is captured on its own."""

from collections.abc import Sequence
from typing import NamedTuple

from fairseq_moe.search.places import Shape
from fairseq_moe.search.requests import Request
from fairseq_moe.search.rules import Rules
from fairseq_moe.transformer.model import Transformer


class Capacity(NamedTuple):
    """Of one worker."""

    hypotheses: int
    slots: int
    """Hypotheses times positions."""
    bytes: int
    steps_between_reads: int
    last_steps_between_reads: int
    """When no sentence waits for a place."""


CPU = Capacity(640, 24_000, 2**30, 1, 1)
NATIVE = Capacity(320, 24_000, 2**30, 2, 24)  # Its idle places cost nothing.
GPU = Capacity(2560, 128_000, 2**31, 4, 4)
SHORTEST_SOURCE = 32


def _rounded_up(count: int) -> int:
    return count and 1 << (count - 1).bit_length()


def shape_for(request: Request, rules: Rules) -> Shape:
    """Of one place that is likely to hold its search."""
    source, prefix = max(SHORTEST_SOURCE, _rounded_up(len(request.source))), len(request.prefix)
    # The minimum length begins to hold where the prefixes end, so there their length matters.
    prefix = prefix if prefix < rules.min_length else _rounded_up(prefix)
    length = max(prefix + source * 3 // 2, rules.min_length + 2)
    return Shape(1, length, source if request.source else 0, prefix)


def bytes_of(models: Sequence[Transformer], beam: int, shape: Shape) -> int:
    return shape.places * sum(_bytes_of_a_place(model, beam, shape) for model in models)


def _bytes_of_a_place(model: Transformer, beam: int, shape: Shape) -> int:
    """A source waits in one copy and is read from another. A captured encoder keeps its buffers."""
    config, weight = model.config, model.decoder.embed_tokens.weight
    slots = beam * shape.length + 2 * shape.source_length
    keys_and_values = 2 * config.decoder.layer_count * config.decoder.model_dim * slots
    hidden = 2 * config.moe.top_k * config.encoder.expert_hidden_dim if config.encoder else 0
    numbers = keys_and_values + hidden * shape.source_length + beam * config.output_size
    return numbers * (4 if weight.is_cpu else weight.itemsize)


def fitted(models: Sequence[Transformer], beam: int, shape: Shape, capacity: Capacity) -> Shape:
    """With places for `shape.places` sentences, or for as many as fit, but at least one."""
    rows = min(capacity.hypotheses, capacity.slots // shape.length)
    affordable = capacity.bytes // bytes_of(models, beam, shape._replace(places=1))
    places = min(rows // beam, affordable, _rounded_up(shape.places))
    if capacity is NATIVE:  # With more, a step reads far more keys and values than weights.
        places = min(places, max(64, models[0].config.decoder.model_dim // 2))
    return shape._replace(places=max(1, places))
