"""The output projection and its label-smoothed cross-entropy."""

from typing import NamedTuple

from torch import Tensor

from fairseq_moe.kernels.linear import linear


class VocabularyLoss(NamedTuple):
    """Sums over the tokens. Only `loss` carries a gradient."""

    loss: Tensor
    nll_loss: Tensor
    correct: Tensor | None
    total: int


def vocabulary_loss(
    features: Tensor, weight: Tensor, target: Tensor, smoothing: float, count_correct: bool
) -> VocabularyLoss:
    """(T, D), (V, D), (T). As in fairseq, each other word gets smoothing / (V - 1)."""
    log_probabilities = linear(features, weight).float().log_softmax(-1)
    nll_loss = -log_probabilities.gather(1, target[:, None]).sum()
    floor = smoothing / (len(weight) - 1)
    loss = (1 - smoothing - floor) * nll_loss - floor * log_probabilities.sum()
    correct = (log_probabilities.argmax(1) == target).sum() if count_correct else None
    return VocabularyLoss(loss, nll_loss.detach(), correct, len(target))
