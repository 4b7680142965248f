"""The output projection and its label-smoothed cross-entropy, a few rows at a time.

The gradient is computed with the loss, while each chunk of logits is still in the cache, so the
(T, V) logits never exist.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_moe.kernels import hardware
from fairseq_moe.kernels.dtypes import operands, widened
from fairseq_moe.kernels.product import add_product, new_product_sum, product
from fairseq_moe.kernels.row_losses import RowLosses, Wanted


class VocabularyLoss(NamedTuple):
    """Sums over the tokens. Only `loss` carries a gradient."""

    loss: Tensor
    nll_loss: Tensor
    correct: Tensor | None
    divergence: Tensor
    """(KL(p, q) + KL(q, p)) / 2 for each row p and its partner q. 0 without `consistency`."""


def vocabulary_loss(
    features: Tensor,
    weight: Tensor,
    target: Tensor,
    smoothing: float,
    count_correct: bool,
    ignored: Tensor | None = None,
    consistency: float = 0.0,
) -> VocabularyLoss:
    """(T, D), (V, D), (T). As in fairseq, each other word gets smoothing / (V - 1).

    `ignored` (T) is true for the rows that do not count. With `consistency`, rows 2n and 2n + 1
    are partners, and the loss gains that weight of the `divergence`.
    """
    if ignored is not None:  # A row of zeros gives the weights no gradient.
        features = features.masked_fill(ignored[:, None], 0)
    floor = smoothing / (len(weight) - 1)
    wanted = Wanted(1 - smoothing - floor, consistency, count_correct, torch.is_grad_enabled())
    with operands(features, weight) as cast:
        loss, nll_loss, correct, divergence = _ChunkedLoss.apply(
            *cast, target, ignored, floor, wanted
        )
    return VocabularyLoss(loss, nll_loss, correct.long() if count_correct else None, divergence)


def bias_as_column(features: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Operands whose product includes the bias. Eight more columns keep a GPU's rows aligned."""
    if bias is None:
        return features, weight
    return F.pad(features, (0, 8), value=1), torch.cat((weight, F.pad(bias[:, None], (0, 7))), 1)


def chunk_rows(weight: Tensor) -> int:
    """A GPU wants few launches, oneDNN a chunk in the cache, and BLAS to pack the weights seldom."""
    if not weight.is_cpu:
        return max(256, 2**27 // len(weight) // 256 * 256)
    return 256 if hardware.ONEDNN_BEATS_BLAS else 512


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        target: Tensor,
        ignored: Tensor | None,
        floor: float,
        wanted: Wanted,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        ctx.dtype = features.dtype
        features, weight = widened(features), widened(weight)
        # The floor is the same for every word, so its share needs only these two sums.
        feature_sum, weight_sum = (t.sum(0, dtype=torch.float32) for t in (features, weight))
        by_row, row_losses = feature_sum.new_zeros(4, len(features)), RowLosses(wanted)
        if wanted.with_gradient:
            grad_features, grad_weight = feature_sum.new_empty(features.shape), None
            if ctx.needs_input_grad[1]:
                grad_weight = new_product_sum(weight).sub_(floor * feature_sum)

        rows = chunk_rows(weight)
        buffer = features.new_empty(min(rows, len(features)), len(weight))
        # oneDNN takes no `out`.
        reused = not (
            weight.is_cpu and weight.dtype == torch.float32 and hardware.ONEDNN_BEATS_BLAS
        )
        for start in range(0, len(features), rows):
            chunk = slice(start, start + rows)
            x = features[chunk]
            logits = product(x, weight.T, out=buffer[: len(x)] if reused else None)
            row_losses(logits, target[chunk], by_row[:, chunk])  # The logits become their gradient.
            if wanted.with_gradient:
                grad_features[chunk] = product(logits, weight)
                if grad_weight is not None:
                    add_product(grad_weight, logits.T, x)

        if wanted.with_gradient:
            ctx.save_for_backward(grad_features.sub_(floor * weight_sum), grad_weight)
        counted = by_row if ignored is None else by_row.masked_fill_(ignored, 0)
        # The mean gaps of two partners add up to their two KLs, as the normalisers cancel.
        normalisers, nll_loss, correct, divergence = counted.sum(1)
        uniform_loss = len(weight) * normalisers - feature_sum.dot(weight_sum)
        ctx.mark_non_differentiable(nll_loss, correct, divergence)
        ctx.set_materialize_grads(False)
        loss = wanted.confidence * nll_loss + floor * uniform_loss
        if wanted.consistency:
            loss.add_(divergence, alpha=wanted.consistency)
        return loss, nll_loss, correct, divergence

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (
            None if saved is None else (grad * saved).to(ctx.dtype).contiguous()
            for saved in ctx.saved_tensors
        )
        return *scaled, None, None, None, None
