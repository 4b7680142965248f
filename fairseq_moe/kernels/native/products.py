"""Linear maps, plain or with a matrix for each expert, in fp32 or int8."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.decoding_weights import Following, Int8Weights, quantised
from fairseq_moe.kernels.dtypes import autocasting
from fairseq_moe.kernels.memory import zeros
from fairseq_moe.kernels.native.kernel import Bools1, Floats1, Floats2, Floats4, Ints1, Kernel
from fairseq_moe.kernels.native.launching import CURRENT, is_idle, launch, new
from fairseq_moe.kernels.native.tile import CACHE_LINE, LARGEST_WEIGHT, PANEL, ROWS, multiply_tile
from fairseq_moe.kernels.native.vectors import LANES, largest, load, maximum, save, total, vector

BLOCK_BYTES = 2**17  # Of panels that stay in a core's cache while all rows pass by.
FEW_ROWS = 16  # With fewer, the time goes to reading the weights.
NO_FLOATS, NO_BIAS = torch.empty(0, device="cpu").float(), torch.empty(0, 0, device="cpu").float()
NO_EXPERTS = NO_FLOATS.long()


class Panels:
    """Matrices (E, out, in) as `tile` reads them."""

    def __init__(self, weight: Tensor, is_int8: bool) -> None:
        matrices = weight.detach().view(-1, *weight.shape[-2:])
        experts, self.width, inputs = matrices.shape
        count, depth = -(-self.width // PANEL), -(-inputs // 4) if is_int8 else inputs
        self.panels = zeros((experts, count, depth + 1, PANEL), matrices)
        self.scales = matrices.new_empty(experts, self.width) if is_int8 else NO_BIAS
        for index, matrix in enumerate(matrices):
            matrix = F.pad(matrix, (0, 0, 0, -self.width % PANEL))
            if is_int8:
                integers, scales = quantised(F.pad(matrix, (0, -inputs % 4)), LARGEST_WEIGHT)
                self.scales[index] = scales[: self.width, 0]
                offsets = -128 * integers.sum(1, dtype=torch.int32)  # The inputs have 128 added.
                self.panels[index, :, depth].view(torch.int32).copy_(offsets.view(count, PANEL))
                matrix = integers.view(torch.float32)
            words = matrix.view(torch.int32).view(count, PANEL, depth).mT
            self.panels[index, :, :depth].view(torch.int32).copy_(words)

    def multiply(self, x: Tensor, bias: Tensor | None, experts: Tensor = NO_EXPERTS) -> Tensor:
        """(T, in) -> (T, out). Given `experts` (T K), each row goes to its K: (T K, out)."""
        x, row_scales, idle = x.contiguous(), NO_FLOATS, CURRENT.idle
        if len(self.scales):
            floats, x, row_scales = x, new(len(x), self.panels.size(2) - 1), new(len(x))
            launch(_quantise, len(x), 32 * floats.numel(), idle, floats, x, row_scales)
        out = new(len(experts) or len(x), self.width)
        bias = NO_BIAS if bias is None else bias.view(-1, self.width)
        work = max(len(out), FEW_ROWS) * self.panels.numel() // len(self.panels)
        weights = self.panels, self.scales, bias
        launch(_product, self.panels.size(1), work, idle, x, row_scales, experts, *weights, out)
        return out


class PanelWeights(Following):
    """Like `PackedWeights`, or like `Int8Weights` if it is given the weights to quantise."""

    def __init__(self, to_quantise: Tensor | None = None) -> None:
        super().__init__()
        self._int8 = None if to_quantise is None else Panels(to_quantise, is_int8=True)

    def suits(self, rows: Tensor) -> bool:
        if self._int8:
            return Int8Weights.suits(rows)
        plain = not (torch.is_grad_enabled() or autocasting(rows.device))
        return rows.is_cpu and rows.dtype is torch.float32 and plain

    def of(self, weight: Tensor) -> Panels:
        return self._int8 or self.derived(weight, 0, lambda: Panels(weight, is_int8=False))

    def __call__(self, rows: Tensor, weight: Any, bias: Tensor | None, sizes: list[int]) -> Tensor:
        if sizes == [len(rows)]:
            return self.of(weight).multiply(rows, bias)
        counts = torch.tensor([*sizes, len(rows) - sum(sizes)], device="cpu")
        output = self.of(weight).multiply(rows, bias, torch.repeat_interleave(counts))
        output[sum(sizes) :] = 0
        return output


@Kernel
def _quantise(
    start: int, stop: int, idle: Bools1, x: Floats2, out: Floats2, scales: Floats1
) -> None:
    for row in range(start, stop):
        if is_idle(idle, row, len(x)):
            continue
        peaks, check = vector(1e-20), vector(0)
        for column in range(0, x.shape[1], LANES):
            values = load(x, (row, column), 0)
            peaks, check = maximum(maximum(peaks, values), 0 - values), check + values * 0
        scale = largest(peaks) / np.float32(127)
        scales[row] = scale + total(check)  # A NaN must not vanish among integers.
        floats, unsigned, inverse = x[row], out[row].view(np.uint8), np.float32(1) / scale
        for column in range(len(floats)):
            unsigned[column] = np.int32(floats[column] * inverse + np.float32(128.5))


@Kernel
def _product(
    start: int,
    stop: int,
    idle: Bools1,
    x: Floats2,
    row_scales: Floats1,
    experts: Ints1,
    panels: Floats4,
    scales: Floats2,
    bias: Floats2,
    out: Floats2,
) -> None:
    """Over the panels. A row whose expert does not exist is skipped."""
    rows, addresses = np.empty(len(out), np.int64), np.empty(len(out), np.int64)
    factors, sums = np.ones(len(out), np.float32), np.empty((ROWS, PANEL), np.float32)
    depth, panel_bytes, is_int8 = x.shape[1], panels.strides[1], len(scales) > 0
    block, copies = max(1, BLOCK_BYTES // panel_bytes), len(out) // max(1, len(x))
    for expert in range(len(panels)):
        count = 0
        for row in range(len(out)):
            if (len(experts) == 0 or experts[row] == expert) and not is_idle(idle, row, len(out)):
                rows[count], addresses[count] = row, x[row // copies].ctypes.data
                if is_int8:
                    factors[count] = row_scales[row // copies]
                count += 1
        for first in range(start, stop, block):
            last = min(first + block, stop)
            ahead = np.int64(panels[expert, first].ctypes.data) + (last - first) * panel_bytes
            next_end = ahead + block * panel_bytes
            for top in range(0, count, ROWS):
                height, tile = min(ROWS, count - top), addresses[top:].ctypes.data
                for panel in range(first, last):
                    weights = panels[expert, panel].ctypes.data
                    multiply_tile(height, is_int8, tile, weights, depth, ahead, sums.ctypes.data)
                    ahead += depth * CACHE_LINE * (ahead < next_end)
                    left = panel * PANEL
                    for column in range(left, min(left + PANEL, out.shape[1]), LANES):
                        scale = load(scales, (expert, column), 0) if is_int8 else vector(1)
                        shift = load(bias, (expert, column), 0) if len(bias) else vector(0)
                        for n in range(height):
                            value = load(sums, (n, column - left), 0) * factors[top + n]
                            save(out, (rows[top + n], column), value * scale + shift)
