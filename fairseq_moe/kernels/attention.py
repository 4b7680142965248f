"""Scaled dot-product attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.precision import no_autocast, widened


def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout: float
) -> Tensor:
    """(B, H, Q, d), (B, H, L, d), (B, H, L, d) -> (B, H, Q, d)

    `visible` broadcasts to (B, H, Q, L) and says which keys each query may read.
    """
    with no_autocast(query.device):
        return F.scaled_dot_product_attention(
            widened(query), widened(key), widened(value), visible, dropout
        ).to(query.dtype)


def attention_weights(query: Tensor, key: Tensor, visible: Tensor | None) -> Tensor:
    """The fp32 probabilities (B, H, Q, L) that `attend` uses."""
    with no_autocast(query.device):
        scores = query.float() @ key.float().mT * query.size(-1) ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    return scores.softmax(-1)
