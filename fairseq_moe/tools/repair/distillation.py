"""The second repair: the MoE layers together learn the whole model's predictions of each word."""

from collections.abc import Iterator, Sequence
from random import Random

import torch
from torch import Tensor, nn

from fairseq_moe.checkpoints.file import Weights
from fairseq_moe.kernels.product import product
from fairseq_moe.kernels.vocabulary_loss import chunk_rows
from fairseq_moe.tools.batches import Batch
from fairseq_moe.tools.repair.descent import descend
from fairseq_moe.transformer.model import Transformer

PACE = 0.15
MOST_LOGITS = 2**24


def distilled(
    student: Transformer, teacher: Transformer, batches: Sequence[Batch], steps: int
) -> Weights:
    """The new weights of the student's MoE layers."""
    draws = _shuffled(batches)

    def loss() -> Tensor:
        batch = next(draws)
        ours, theirs = features(student, batch), features(teacher, batch)
        return (ours * divergence_gradient(ours, theirs, student.decoder.output_projection)).sum()

    descend(list(student.moe_layers().values()), loss, steps, PACE, "distilling")
    return {key: each.detach() for key, each in student.named_parameters() if each.requires_grad}


def features(model: Transformer, batch: Batch) -> Tensor:
    """(T, D) Any rows of padding are zeros, on which two models agree."""
    source, previous, targets = batch.inputs_for(model)
    output = model.features(source, previous, targets, allow_padding=True)
    padding = output.layout.padding
    return output.x if padding is None else output.x.masked_fill(padding[:, None], 0)


@torch.no_grad()
def divergence(ours: Tensor, theirs: Tensor, output_layer: nn.Linear) -> Tensor:
    """KL(theirs || ours) of the words that two sets of features (T, D) predict, summed over T."""
    total = ours.new_zeros(())
    for our_logits, their_logits in _logits(ours, theirs, output_layer):
        expected = their_logits.log_softmax(1)
        total += (expected.exp() * (expected - our_logits.log_softmax(1))).sum()
    return total


@torch.no_grad()
def divergence_gradient(ours: Tensor, theirs: Tensor, output_layer: nn.Linear) -> Tensor:
    """With respect to `ours`. Autograd would hold all (T, V) logits for it."""
    chunks = _logits(ours, theirs, output_layer)
    return torch.cat(
        [product(a.softmax(1).sub_(b.softmax(1)), output_layer.weight) for a, b in chunks]
    )


def _logits(
    ours: Tensor, theirs: Tensor, output_layer: nn.Linear
) -> Iterator[tuple[Tensor, Tensor]]:
    """A few rows at a time."""
    rows = min(chunk_rows(output_layer.weight), MOST_LOGITS // len(output_layer.weight))
    for our_rows, their_rows in zip(ours.split(rows), theirs.split(rows), strict=True):
        yield output_layer(our_rows), output_layer(their_rows)


def _shuffled(batches: Sequence[Batch]) -> Iterator[Batch]:
    random = Random(0)
    while True:
        yield from random.sample(batches, len(batches))
