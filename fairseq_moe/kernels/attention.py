"""Scaled dot-product attention."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_moe.kernels.dropout import dropout
from fairseq_moe.kernels.precision import HALF_DTYPES, no_autocast

# Not cuDNN, which makes a plan for each new shape, and nearly every batch has one.
GPU_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout_rate: float
) -> Tensor:
    """(B, H, Q, d), (B, H, L, d), (B, H, L, d) -> (B, H, Q, d)

    `visible` broadcasts to (B, H, Q, L) and says which keys each query may read.
    """
    plain = (
        query.dtype is torch.float32 and not dropout_rate and not torch.is_autocast_enabled("cpu")
    )
    if not query.is_cpu:
        with sdpa_kernel(GPU_BACKENDS):
            return F.scaled_dot_product_attention(query, key, value, visible, dropout_rate)
    if plain:
        return F.scaled_dot_product_attention(query, key, value, visible, dropout_rate)
    dtype = query.dtype
    if dtype in HALF_DTYPES:  # Sentence-sized products are faster in fp32, even with bf16 hardware.
        query, key, value = query.float(), key.float(), value.float()
    with no_autocast(query.device):
        if dropout_rate:
            weights = dropout(attention_weights(query, key, visible), dropout_rate)
            return (weights.to(value.dtype) @ value).to(dtype)
        return F.scaled_dot_product_attention(query, key, value, visible).to(dtype)


def attention_weights(query: Tensor, key: Tensor, visible: Tensor | None) -> Tensor:
    """The fp32 probabilities (B, H, Q, L) that `attend` uses."""
    with no_autocast(query.device):
        scores = query.float() @ key.float().mT * query.size(-1) ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    return scores.softmax(-1)
