"""Weights that no longer change, in the form that a CPU decodes with fastest.

Each form holds stacked matrices (E, out, in) and acts like `grouped_linear`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels import hardware
from fairseq_moe.kernels.dtypes import autocasting
from fairseq_moe.kernels.linear import linear
from fairseq_moe.kernels.product import rounded_size

# Below this many weights, oneDNN's call overhead outweighs its speed.
LARGE_MATRIX = 2**17

Made = TypeVar("Made")


class DecodingWeights(Protocol):
    def suits(self, rows: Tensor) -> bool:
        """If not, the module's own weights serve."""

    def __call__(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, sizes: list[int]
    ) -> Tensor: ...


def is_large(weight: Tensor) -> bool:
    return weight.size(-1) * weight.size(-2) >= LARGE_MATRIX


def _by_group(
    multiply: Callable[[int, Tensor], Tensor], rows: Tensor, sizes: list[int], width: int
) -> Tensor:
    """Each group reads on into the next, up to a size for which oneDNN has built a kernel."""
    parts, start = [], 0
    for index, size in enumerate(sizes):
        if size:
            group = rows[start : start + rounded_size(size)]
            if missing := rounded_size(size) - len(group):
                group = F.pad(group, (0, 0, 0, missing))
            parts.append(multiply(index, group)[:size])
            start += size
    if start < len(rows) or not parts:
        dtype = rows.dtype if rows.is_floating_point() else torch.float32
        parts.append(rows.new_zeros(len(rows) - start, width, dtype=dtype))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Following:
    """Holds what is made from weights, on first use and again when torch changes them."""

    def __init__(self) -> None:
        self._source: Tensor | None = None  # Held, so that no new weights can take its address.
        self._stamp = 0, 0
        self._made: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | vars(Following())  # oneDNN's tensors cannot be copied or pickled.

    def derived(self, weight: Tensor, index: int, make: Callable[[], Made]) -> Made:
        if self._stamp != stamp(weight):
            self._made, self._source, self._stamp = {}, weight.detach(), stamp(weight)
        if (made := self._made.get(index)) is None:
            made = self._made[index] = make()
        return made


def stamp(weight: Tensor) -> tuple[int, int]:
    """It changes with the weights, unless they are written through `.data`."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class PackedWeights(Following):
    """Copies in oneDNN's own layout."""

    @staticmethod
    def suits(rows: Tensor) -> bool:
        native = rows.dtype == torch.float32 or (
            rows.dtype == torch.bfloat16 and hardware.NATIVE_BF16
        )
        plain = not (torch.is_grad_enabled() or autocasting(rows.device))
        return rows.is_cpu and hardware.ONEDNN and native and plain

    def __call__(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, sizes: list[int]
    ) -> Tensor:
        def pack(index: int) -> Tensor:
            matrix = weight.view(-1, *weight.shape[-2:])[index]
            return torch.ops.mkldnn._reorder_linear_weight(matrix, 64)

        def multiply(index: int, group: Tensor) -> Tensor:
            packed = self.derived(weight, index, lambda: pack(index))
            shift = bias if bias is None or bias.dim() == 1 else bias[index]
            return torch.ops.mkldnn._linear_pointwise(group, packed, shift, "none", [], "")

        return _by_group(multiply, rows, sizes, weight.size(-2))


class Int8Weights:
    """One scale for each row of the weights and of the input, so that no token affects another."""

    def __init__(self, weight: Tensor, largest: int | None = None) -> None:
        largest = largest or _largest_exact_weight()
        self.width = weight.size(-2)
        self.scales, self.matrices = [], []
        for matrix in weight.detach().view(-1, *weight.shape[-2:]):
            integers, scale = quantised(matrix, largest)
            self.scales.append(scale[:, 0])
            self.matrices.append(
                torch.ops.onednn.qlinear_prepack(integers, None) if hardware.ONEDNN else integers
            )
        self._zero_points = weight.new_zeros(self.width, dtype=torch.int64)

    @staticmethod
    def suits(rows: Tensor) -> bool:
        if not rows.is_cpu or rows.dtype != torch.float32:
            raise SettingError(
                "moe_precision int8 runs on a CPU, from fp32; add --cpu and drop --fp16."
            )
        return True

    def __call__(self, rows: Tensor, weight: Any, bias: Tensor | None, sizes: list[int]) -> Tensor:
        scales = _row_scales(rows, 127)
        unsigned = (rows / scales).add_(128.5).to(torch.uint8)
        output = _by_group(self._multiply, unsigned, sizes, self.width).mul_(scales)
        if bias is not None and bias.dim() == 2:
            counts = torch.tensor(sizes, device=rows.device)
            output[: sum(sizes)] += bias.index_select(0, torch.repeat_interleave(counts))
        elif bias is not None:
            output += bias
        return output

    def _multiply(self, index: int, unsigned: Tensor) -> Tensor:
        matrix, scale = self.matrices[index], self.scales[index]
        if not matrix.is_mkldnn:
            return F.linear(unsigned.float() - 128, matrix.float()) * scale
        quantised = unsigned, 1.0, 128, matrix, scale, self._zero_points
        return torch.ops.onednn.qlinear_pointwise(
            *quantised, None, 1.0, 0, torch.float32, "none", [], ""
        )


@cache
def _largest_exact_weight() -> int:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, which 8-bit weights overflow."""
    ones = torch.ones(16, 64, dtype=torch.float32, device="cpu")
    return 127 if (Int8Weights(ones, 127)(ones, None, None, [16]) - 64).abs().max() < 0.01 else 63


def quantised(matrix: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """(..., N) -> int8 up to `largest`, and each row's scale (..., 1)."""
    scales = _row_scales(matrix, largest)
    return (matrix / scales).round_().to(torch.int8), scales


def _row_scales(matrix: Tensor, largest: int) -> Tensor:
    return matrix.abs().amax(-1, keepdim=True).clamp_min_(1e-20).div_(largest)


class StoredWeights:
    """Matrices that stay in their file. Each is read, converted and moved whenever it has rows."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored

    @staticmethod
    def suits(rows: Tensor) -> bool:
        return True

    def __call__(self, rows: Tensor, weight: Any, bias: Any, sizes: list[int]) -> Tensor:
        if len(self.stored.shape) == 2:
            return linear(rows, self.stored.to(rows), bias)
        *groups, spare = rows.split([*sizes, len(rows) - sum(sizes)])
        outputs = [
            linear(group, self.stored[index].to(rows), bias[index])
            for index, group in enumerate(groups)
            if len(group)
        ]
        return torch.cat([*outputs, rows.new_zeros(len(spare), bias.size(1))])
