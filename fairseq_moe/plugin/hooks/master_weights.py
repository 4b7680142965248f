"""Copies between half-precision weights and their fp32 masters in one operation, not one each."""

from typing import Any

import torch
from fairseq.optim import FP16Optimizer
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.plugin.hooks.adam import FairseqAdam


def _is_ours(optimizer: Any) -> bool:
    return isinstance(optimizer.fp32_optimizer, FairseqAdam) and not optimizer.has_flat_params


def _beside_masters(optimizer: Any) -> list[tuple[Tensor, Any]]:
    """Each trained weight, with its master."""
    pairs = zip(optimizer.fp16_params, optimizer.fp32_params, strict=True)
    return [(weight, master) for weight, master in pairs if weight.requires_grad]


@torch.no_grad()
def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    targets, sources = zip(*pairs, strict=True)
    torch._foreach_copy_(targets, sources)


@around(FP16Optimizer, "_sync_fp16_grads_to_fp32")
def _widen_the_gradients(sync: Function, optimizer: Any) -> None:
    if not (_is_ours(optimizer) and optimizer._needs_sync):
        sync(optimizer)
        return
    pairs = _beside_masters(optimizer)
    if idle := [master.grad for weight, master in pairs if weight.grad is None]:
        torch._foreach_zero_(idle)
    if used := [(master.grad, weight.grad) for weight, master in pairs if weight.grad is not None]:
        _copy(used)
    optimizer._needs_sync = False


@around(FP16Optimizer, "_sync_fp32_params_to_fp16")
def _round_the_weights(sync: Function, optimizer: Any) -> None:
    if not _is_ours(optimizer):
        sync(optimizer)
        return
    _copy(_beside_masters(optimizer))


@around(FP16Optimizer, "zero_grad")
def _leave_what_will_be_overwritten(zero_grad: Function, optimizer: Any) -> None:
    if not _is_ours(optimizer):
        zero_grad(optimizer)
        return
    for weight in optimizer.fp16_params:
        weight.grad = None
    optimizer._needs_sync = True  # Nothing reads the masters' gradients before the next copy.
    if optimizer.scaler is not None:
        optimizer._multiply_factor = 1 / float(optimizer.scaler.loss_scale)
