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


class VocabularyLoss(NamedTuple):
    """Sums over the tokens. Only `loss` carries a gradient."""

    loss: Tensor
    nll_loss: Tensor
    correct: Tensor | None


def vocabulary_loss(
    features: Tensor,
    weight: Tensor,
    target: Tensor,
    smoothing: float,
    count_correct: bool,
    ignored: Tensor | None = None,
) -> VocabularyLoss:
    """(T, D), (V, D), (T). As in fairseq, each other word gets smoothing / (V - 1).

    `ignored` (T) is true for the rows that do not count.
    """
    if ignored is not None:  # A row of zeros gives the weights no gradient.
        features = features.masked_fill(ignored[:, None], 0)
    with operands(features, weight) as cast:
        options = smoothing, count_correct, torch.is_grad_enabled()
        loss, nll_loss, correct = _ChunkedLoss.apply(*cast, target, ignored, *options)
    return VocabularyLoss(loss, nll_loss, correct.long() if count_correct else None)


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
        smoothing: float,
        count_correct: bool,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.dtype = features.dtype
        features, weight = widened(features), widened(weight)
        floor = smoothing / (len(weight) - 1)
        confidence = 1 - smoothing - floor
        # The floor is the same for every word, so its share needs only these two sums.
        feature_sum, weight_sum = (t.sum(0, dtype=torch.float32) for t in (features, weight))
        # For each row: its normaliser, its negative log-likelihood, and whether it is right.
        by_row = feature_sum.new_zeros(3, len(features))
        if with_gradient:
            grad_features, grad_weight = feature_sum.new_empty(features.shape), None
            if ctx.needs_input_grad[1]:
                grad_weight = new_product_sum(weight).sub_(floor * feature_sum)

        rows = chunk_rows(weight)
        # New buffers for each chunk would wander through the heap, and out of the cache.
        half = features.dtype != torch.float32
        products = features.new_empty(min(rows, len(features)), len(weight))
        buffer = torch.empty_like(products, dtype=torch.float32) if half else products
        for start in range(0, len(features), rows):
            x, words = features[start : start + rows], target[start : start + rows, None]
            reused = half or not (x.is_cpu and hardware.ONEDNN_BEATS_BLAS)  # oneDNN takes no `out`.
            rounded = product(x, weight.T, out=products[: len(x)] if reused else None)
            logits = buffer[: len(x)].copy_(rounded) if half else rounded
            normaliser, nll, right = by_row[:, start : start + rows]
            if count_correct:
                torch.eq(logits.argmax(1), words[:, 0], out=right)
            chosen, largest = logits.gather(1, words)[:, 0], logits.amax(1)
            probabilities = torch.softmax(logits, 1, out=logits)
            torch.sub(largest, probabilities.amax(1).log_(), out=normaliser)
            torch.sub(normaliser, chosen, out=nll)
            if with_gradient:
                probabilities.scatter_add_(1, words, chosen.new_full(words.shape, -confidence))
                grad_logits = rounded.copy_(probabilities)
                grad_features[start : start + rows] = product(grad_logits, weight)
                if grad_weight is not None:
                    add_product(grad_weight, grad_logits.T, x)

        if with_gradient:
            ctx.save_for_backward(grad_features.sub_(floor * weight_sum), grad_weight)
        counted = by_row if ignored is None else by_row.masked_fill_(ignored, 0)
        normalisers, nll_loss, correct = counted.sum(1)
        uniform_loss = len(weight) * normalisers - feature_sum.dot(weight_sum)
        ctx.mark_non_differentiable(nll_loss, correct)
        ctx.set_materialize_grads(False)
        return confidence * nll_loss + floor * uniform_loss, nll_loss, correct

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (
            None if saved is None else (grad * saved).to(ctx.dtype).contiguous()
            for saved in ctx.saved_tensors
        )
        return *scaled, None, None, None, None, None
