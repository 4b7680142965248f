"""The kernels for grouped products, and the choice among them. Only the loop waits for a GPU."""

import os
from functools import cache
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels import grouped_torch, hardware
from fairseq_moe.kernels.grouped_operators import Operators
from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.kernels.trial import passes_trial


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


BACKENDS: dict[str, Backend] = {
    "grouped_mm": grouped_torch,
    "triton": Operators("grouped_triton"),
    "loop": Operators("grouped_loop"),
}


def choose_backend(kernel: str, rows: Tensor, weight: Tensor) -> str:
    """A key of `BACKENDS`. `rows` have the dtype of the product already."""
    experts, outputs, inputs = weight.shape
    # The compiler cannot read an offset, and a compiled layer's weights are whole tensors.
    offset = 0 if torch.compiler.is_compiling() else weight.storage_offset()
    aligned = outputs % 8 == inputs % 8 == offset % 8 == 0
    backend = backend_for(kernel, rows.device, rows.dtype, experts, aligned)
    return backend if rows.size(0) > 0 else "loop"


def backend_for(
    kernel: str, device: torch.device, dtype: torch.dtype, experts: int, aligned: bool
) -> str:
    if kernel == "triton":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if not hardware.has_triton() or (device.type == "cpu" and not interpreted):
            raise SettingError("--moe-kernel triton needs a GPU and the triton package; use auto.")
        return "triton"
    # One network is one plain product, and there are none where they are held in another form.
    if experts <= 1 or dtype is torch.float64:
        return "loop"
    suitable = {
        "grouped_mm": dtype is torch.bfloat16
        and aligned
        and experts < 1024
        and hardware.fuses_grouped_mm(device),
        "triton": kernel == "auto" and hardware.runs_triton(device) and hardware.has_triton(),
    }
    return next(
        (name for name in suitable if suitable[name] and _works(name, device, dtype)), "loop"
    )


@cache
def _works(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    trials = [7, 0, 1], [300, 0, 129]  # For its smallest and largest tiles.
    return passes_trial(
        f"the experts' {name} kernel",
        device,
        lambda: all(_agrees(BACKENDS[name], sizes, device, dtype) for sizes in trials),
    )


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
