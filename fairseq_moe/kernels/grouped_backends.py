"""Grouped linear maps whose group sizes stay on the device, so that the host never waits."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels import grouped_torch, hardware
from fairseq_moe.kernels.dtypes import operands
from fairseq_moe.kernels.permute import Permutation
from fairseq_moe.kernels.transfer import on_device


class Backend(Protocol):
    """Row n is `x[index[n]]`, or `x[n]`. `ends` (E + 1) closes each group, and then the spare rows."""

    def product(
        self, x: Tensor, index: Tensor | None, right: Tensor, bias: Tensor | None, ends: Tensor
    ) -> Tensor:
        """Rows (N, in) @ `right` (E, in, out) + `bias` (E, out), with zeros for the spare rows."""

    def gradients(
        self, grad: Tensor, x: Tensor, index: Tensor | None, ends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Of the weights (E, out, in) and the biases (E, out)."""


def choose_backend(kernel: str, rows: Tensor, weight: Tensor) -> Backend | None:
    """None means the plain loop. `rows` have the dtype of the product already."""
    if kernel == "triton":
        if not find_spec("triton") or (rows.is_cpu and os.environ.get("TRITON_INTERPRET") != "1"):
            raise SettingError("--moe-kernel triton needs a GPU and the triton package; use auto.")
        return import_module("fairseq_moe.kernels.grouped_triton") if len(rows) else None
    if rows.dtype is not torch.bfloat16 or not hardware.fuses_grouped_mm(rows.device):
        return None
    aligned = weight.size(1) % 8 == weight.size(2) % 8 == weight.storage_offset() % 8 == 0
    return grouped_torch if aligned and len(rows) and 1 < len(weight) < 1024 else None


def group_ends(sizes: list[int] | Tensor, rows: int, device: torch.device) -> Tensor:
    counts = sizes if isinstance(sizes, Tensor) else on_device(sizes, device)
    return F.pad(counts.cumsum(0, dtype=torch.int32), (0, 1), value=rows)


def fused_linear(
    backend: Backend,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ends: Tensor,
    permutation: Permutation | None = None,
) -> Tensor:
    """Like `grouped_linear`, of `x` or of `permutation.spread(x)`."""
    with operands(x.contiguous(), weight, bias) as cast:
        return _FusedLinear.apply(*cast, ends, backend, permutation)


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        ends: Tensor,
        backend: Backend,
        permutation: Permutation | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        ctx.backend, ctx.permutation = backend, permutation
        ctx.index = None if permutation is None else permutation.token_of_row
        return backend.product(x, ctx.index, weight.mT, bias, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = ctx.backend.product(grad, None, weight, None, ends)
        grad_x = grad_rows if ctx.permutation is None else ctx.permutation.sum_by_token(grad_rows)
        return grad_x, *ctx.backend.gradients(grad, x, ctx.index, ends), None, None, None
