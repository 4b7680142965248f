"""The first repair: each pruned layer learns the whole layer's outputs, for the same inputs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.checkpoints.file import Checkpoint, Weights
from fairseq_moe.checkpoints.on_disk import Spool
from fairseq_moe.moe import Hints
from fairseq_moe.tools.records import Record, blank_model
from fairseq_moe.tools.repair.descent import STEP_TOKENS, descend

PACE = 2.0


class Examples:
    """What one whole layer read and gave. They wait on disk until that layer's turn."""

    def __init__(self, scratch: Path) -> None:
        self._tokens, self._outputs = Spool(scratch), Spool(scratch)
        self._lengths: list[Tensor] = []
        self._summaries: list[Tensor] = []

    def add(self, record: Record) -> None:
        self._tokens.add(record.tokens)
        self._outputs.add(record.outputs)
        self._lengths.append(record.sentences.bincount().cpu())
        if record.summaries is not None:
            self._summaries.append(record.summaries.cpu())

    def draws(self, device: torch.device) -> Iterator[tuple[Tensor, Hints, Tensor]]:
        """Endless inputs (T, D), hints and outputs (T, D), of whole sentences as routers need."""
        tokens, outputs = self._tokens.joined(), self._outputs.joined()
        lengths, random = torch.cat(self._lengths), torch.Generator().manual_seed(0)
        summaries = torch.cat(self._summaries).to(device) if self._summaries else None
        sentences = torch.repeat_interleave(lengths)
        steps_a_pass = min(len(lengths), max(1, len(tokens) // STEP_TOKENS))
        while True:
            for chosen in torch.randperm(len(lengths), generator=random).tensor_split(steps_a_pass):
                rows = torch.isin(sentences, chosen).nonzero()[:, 0]
                x, y, of_row = (
                    each[rows].to(device, non_blocking=True)
                    for each in (tokens, outputs, sentences)
                )
                yield x, Hints(sentences=of_row, summaries=summaries), y


def examples_in(records: Iterable[Record], scratch: Path) -> dict[str, Examples]:
    """By layer name."""
    examples: dict[str, Examples] = defaultdict(lambda: Examples(scratch))
    for record in records:
        examples[record.name].add(record)
    return examples


def fitted_layer(
    pruned: Checkpoint, name: str, examples: Examples, steps: int, device: torch.device
) -> Weights:
    """The new weights of one layer. No other is read."""
    layer, prefix = blank_model(pruned).moe_layers()[name].eval(), f"{name}.moe_layer."
    layer.load_state_dict(
        {key: pruned.weights[prefix + key].to(device, torch.float32) for key in layer.state_dict()},
        assign=True,
    )
    draws = examples.draws(device)

    def loss() -> Tensor:
        tokens, hints, expected = next(draws)
        return F.mse_loss(layer(tokens, hints=hints)[0], expected, reduction="sum")

    descend([layer], loss, steps, PACE, name)
    return {prefix + key: weight.detach() for key, weight in layer.named_parameters()}
