"""Grouped linear maps whose group sizes stay on the device, so that the host never waits."""

import logging
import os
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels import grouped_operators, grouped_torch, hardware
from fairseq_moe.kernels.dtypes import no_autocast, operands
from fairseq_moe.kernels.permute import Permutation
from fairseq_moe.kernels.transfer import on_device

logger = logging.getLogger(__name__)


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
        if not _has_triton() or (rows.is_cpu and os.environ.get("TRITON_INTERPRET") != "1"):
            raise SettingError("--moe-kernel triton needs a GPU and the triton package; use auto.")
        return grouped_operators if len(rows) else None
    # One network is one plain product.
    if not len(rows) or len(weight) == 1 or rows.dtype is torch.float64:
        return None
    device = rows.device
    if rows.dtype is torch.bfloat16 and hardware.fuses_grouped_mm(device):
        aligned = weight.size(1) % 8 == weight.size(2) % 8 == weight.storage_offset() % 8 == 0
        if aligned and len(weight) < 1024 and _works(grouped_torch, device, rows.dtype):
            return grouped_torch
    if kernel == "auto" and hardware.runs_triton(device) and _has_triton():
        return grouped_operators if _works(grouped_operators, device, rows.dtype) else None
    return None


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def _works(backend: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it compiles there, and agrees with plain products, on its smallest and largest tiles."""
    if device.type == "meta":
        return True
    try:
        with torch.no_grad(), no_autocast(device):
            if all(_agrees(backend, sizes, device, dtype) for sizes in ([7, 0, 1], [300, 0, 129])):
                return True
        cause = "it disagrees with plain products"
    except Exception as error:  # A compiler or a driver can raise anything.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    logger.warning(
        "the experts use plain products, as %s fails on %s (%s)", backend.__name__, device, cause
    )
    return False


def _agrees(backend: Backend, sizes: list[int], device: torch.device, dtype: torch.dtype) -> bool:
    random, real = torch.Generator().manual_seed(0), sum(sizes)
    rows, outputs, inputs = real + 3, 144, 80

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, device="cpu").to(device, dtype)

    x, grad = drawn(rows, inputs), drawn(rows, outputs)
    weight, bias = drawn(len(sizes), outputs, inputs), drawn(len(sizes), outputs)
    index, ends = torch.arange(rows, device=device).flip(0), group_ends(sizes, rows, device)
    actual = (
        backend.product(x, index, weight.mT, bias, ends),
        backend.product(grad, None, weight, None, ends),
        *backend.gradients(grad, x, index, ends),
    )
    xs, grads = (tensor[:real].float().split(sizes) for tensor in (x[index], grad))
    experts = list(zip(xs, grads, weight.float(), bias.float(), strict=True))
    expected = (
        F.pad(torch.cat([F.linear(a, w, b) for a, _, w, b in experts]), (0, 0, 0, rows - real)),
        F.pad(torch.cat([g @ w for _, g, w, _ in experts]), (0, 0, 0, rows - real)),
        torch.stack([g.T @ a for a, g, *_ in experts]),
        torch.stack([g.sum(0) for g in grads]),
    )
    pairs = zip(actual, expected, strict=True)
    return all((ours.float() - plain).norm() <= 0.02 * plain.norm() for ours, plain in pairs)


def group_ends(sizes: list[int], rows: int, device: torch.device) -> Tensor:
    return on_device(np.array([*accumulate(sizes), rows], np.int32), device)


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
