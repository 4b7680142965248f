"""Runs a checkpoint over sentences and their references, and tells what each MoE layer did."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.loading import load_model, skeleton_for
from fairseq_moe.moe import Hints, MoELayer, Routing
from fairseq_moe.text.coding import PAD
from fairseq_moe.tools.batches import Batch
from fairseq_moe.tools.model_settings import complete_flags
from fairseq_moe.transformer.model import Transformer
from fairseq_moe.translator import choose_device


class Record(NamedTuple):
    """One MoE layer's part in one batch."""

    name: str
    layer: MoELayer
    language: str
    """That of the batch's first sentence."""
    ids: Tensor
    sentences: Tensor
    tokens: Tensor
    summaries: Tensor | None
    """As in `Hints`."""
    routing: Routing
    outputs: Tensor


def blank_model(checkpoint: Checkpoint) -> Transformer:
    """Its weights are unset, and take no memory."""
    return skeleton_for(checkpoint, complete_flags(checkpoint), checkpoint.path)


def open_model(checkpoint: Checkpoint, layers_on_disk: bool = False) -> Transformer:
    """In fp32, and on a GPU if there is one."""
    device, flags = choose_device(None, "fp32"), complete_flags(checkpoint)
    return load_model(checkpoint, device, torch.float32, flags, layers_on_disk)


@torch.no_grad()
def records(checkpoint: Checkpoint, batches: Iterable[Batch]) -> Iterator[Record]:
    model = open_model(checkpoint)
    layers, seen = model.moe_layers(), {}

    def watch(layer: MoELayer, inputs: tuple, named: dict[str, Hints], result: tuple) -> None:
        seen[layer] = inputs[0], named["hints"].summaries, result[0]

    for layer in layers.values():
        layer.register_forward_hook(watch, with_kwargs=True)

    for batch in batches:
        source, previous, targets = batch.inputs_for(model)
        for name, routing in model.features(source, previous, targets).routings.items():
            ids = previous if source is None or name.startswith("decoder") else source
            real, layer = ids != PAD, layers[name]
            tokens, summaries, outputs = seen.pop(layer)
            place = name, layer, batch.language, ids[real], real.nonzero()[:, 0]
            yield Record(*place, tokens, summaries, routing, outputs)
