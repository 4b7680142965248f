"""Scaled dot-product attention."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_moe.kernels import hardware
from fairseq_moe.kernels.counting import counting
from fairseq_moe.kernels.dropout import dropout
from fairseq_moe.kernels.dtypes import no_autocast, widened
from fairseq_moe.kernels.fusing import fusable

# Not cuDNN, which makes a plan for each new shape, and nearly every batch has one.
GPU_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
FEW_KEYS = 32 if hardware.AVX512 else 96

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)


@fusable
def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout_rate: float
) -> Tensor:
    """(B, H, Q, d), (B, H, L, d), (B, H, L, d) -> (B, H, Q, d)

    `visible` broadcasts to (B, H, Q, L) and says which keys each query may read. Or it is `picks`.
    """
    if visible is not None and visible.layout is torch.sparse_csr:
        return _attend_to_picks(query, key, value, visible)
    if not query.is_cpu:
        with sdpa_kernel(GPU_BACKENDS):
            return F.scaled_dot_product_attention(query, key, value, visible, dropout_rate)
    dtype = query.dtype
    if dropout_rate or (query.requires_grad and _products_train_faster(key)):
        # The product would copy the keys anyway, and more slowly once they are transposed.
        query, key, value = widened(query), widened(key.contiguous()), widened(value)
        weights = dropout(attention_weights(query, key, visible), dropout_rate)
        with no_autocast(query.device):
            return (weights @ value).to(dtype)
    if dtype is torch.float32 and not torch.is_autocast_enabled("cpu"):
        return F.scaled_dot_product_attention(query, key, value, visible)
    with no_autocast(query.device):  # The fused kernel is faster in fp32, even with bf16 hardware.
        wide = query.float(), key.float(), value.float()
        return F.scaled_dot_product_attention(*wide, visible).to(dtype)


def _products_train_faster(key: Tensor) -> bool:
    """On a CPU, the backward pass of torch's fused kernel suits only long fp32 inputs."""
    return _are_few(key) or (key.dtype == torch.bfloat16 and hardware.NATIVE_BF16)


def _are_few(key: Tensor) -> bool:
    """A compiled layer must serve every length."""
    return not torch.compiler.is_compiling() and key.size(2) < FEW_KEYS


def attention_weights(query: Tensor, key: Tensor, visible: Tensor | None) -> Tensor:
    """The probabilities (B, H, Q, L) that `attend` uses."""
    penalty = query.new_zeros(())
    if visible is not None:
        penalty = penalty.where(visible, torch.finfo(query.dtype).min)
    with no_autocast(query.device):
        scores = torch.add(penalty, query @ key.mT, alpha=query.size(-1) ** -0.5)
        return _softmax(scores)


def _softmax(scores: Tensor) -> Tensor:
    if hardware.AVX512 and _are_few(scores.mT):  # It is slow on rows of under two vectors.
        return scores.movedim(-1, 0).softmax(0).movedim(0, -1).contiguous()
    return scores.softmax(-1)


def picks(slots: Tensor, real: Tensor, heads: int, slot_count: int) -> Tensor:
    """A `visible` for T queries (T, H, 1, d) on a CPU, which then read no other keys than their own.

    `slots` (T, n) count through the keys of all sentences, and those that are not `real` are hidden.
    """
    (rows, count), device = slots.shape, slots.device
    columns = torch.add(counting(heads, device)[:, None], slots[:, None], alpha=heads).flatten()
    penalties = real.float().log_()[:, None].expand(-1, heads, -1).flatten()
    starts, shape = counting(rows * heads + 1, device) * count, (rows * heads, slot_count * heads)
    return torch.sparse_csr_tensor(starts, columns, penalties, shape, check_invariants=False)


def _attend_to_picks(query: Tensor, key: Tensor, value: Tensor, picked: Tensor) -> Tensor:
    width = query.size(-1)
    keys, values = key.transpose(1, 2).view(-1, width), value.transpose(1, 2).view(-1, width)
    with no_autocast(query.device):
        queries = query.reshape(-1, width).float()
        scores = torch.sparse.sampled_addmm(picked, queries, keys.T, alpha=width**-0.5).values()
        weights = _softmax(scores.view(*query.shape[:3], -1)).flatten()
        mixed = F.embedding_bag(
            picked.col_indices(),
            values,
            picked.crow_indices(),
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
    return mixed.view(query.shape).to(query.dtype)


@fusable
def store(slots: Tensor, positions: Tensor, new_rows: Tensor) -> None:
    """Write keys or values (S, beams, H, d) to (S, L, beams, H, d), at `positions` (S, beams)."""
    slots[counting(len(slots), slots.device), positions[:, 0]] = new_rows.to(slots.dtype)
