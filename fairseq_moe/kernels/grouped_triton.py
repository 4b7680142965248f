"""Grouped products in Triton, with fp32 accumulation, and the gather and the bias fused."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def product_kernel(
    x, index, weight, bias, ends, out,
    experts, inner, columns, expert_stride, inner_stride, column_stride,
    GATHER: tl.constexpr, BIAS: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    # Each group starts a new tile of rows. The rows after the last expert's are one more group.
    groups = tl.arange(0, GROUPS)
    group_ends = tl.load(ends + groups, groups <= experts, 0)
    group_starts = tl.load(ends + groups - 1, (groups > 0) & (groups <= experts), 0)
    tiles = tl.cdiv(group_ends - group_starts, ROWS)
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    mine = (tile >= 0) & (tile < tiles)
    expert = tl.sum(tl.where(mine, groups, 0), 0).to(tl.int64)
    start = tl.sum(tl.where(mine, group_starts + tile * ROWS, 0), 0)
    end = tl.sum(tl.where(mine, group_ends, 0), 0)

    rows = (start + tl.arange(0, ROWS)).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if (end > 0) & (expert < experts):
        sources = tl.load(index + rows, rows < end, 0) if GATHER else rows
        matrix = weight + expert * expert_stride + column[None, :] * column_stride
        for offset in range(0, inner, INNER):
            k = offset + tl.arange(0, INNER)
            left = tl.load(
                x + sources[:, None] * inner + k[None, :],
                (rows < end)[:, None] & (k < inner)[None, :],
                0,
            )
            right = tl.load(
                matrix + k[:, None] * inner_stride,
                (k < inner)[:, None] & (column < columns)[None, :],
                0,
            )
            total = tl.dot(left, right, total, input_precision="ieee")
        if BIAS:
            total += tl.load(bias + expert * columns + column, column < columns, 0).to(tl.float32)[
                None, :
            ]
    inside = (rows < end)[:, None] & (column < columns)[None, :]
    tl.store(
        out + rows[:, None] * columns + column[None, :], total.to(out.dtype.element_ty), inside
    )


@triton.jit
def gradient_kernel(
    grad, x, index, ends, grad_weight, grad_bias, outputs, inputs,
    GATHER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2).to(tl.int64)
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    places, exists = expert * outputs + output, output < outputs
    if tl.program_id(1) == 0:  # The biases have tiles of their own, as a sum would slow a product.
        sums = tl.zeros((INNER, ROWS), tl.float32)
        for offset in range(start, end, INNER):
            rows = (offset + tl.arange(0, INNER)).to(tl.int64)[:, None]
            sums += tl.load(
                grad + rows * outputs + output[None, :], (rows < end) & exists[None, :], 0
            )
        tl.store(grad_bias + places, tl.sum(sums, 0), exists)
    else:
        column = (tl.program_id(1) - 1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for offset in range(start, end, INNER):
            rows = (offset + tl.arange(0, INNER)).to(tl.int64)[:, None]
            sources = tl.load(index + rows, rows < end, 0) if GATHER else rows
            left = tl.load(
                grad + rows * outputs + output[None, :], (rows < end) & exists[None, :], 0
            )
            right = tl.load(x + sources * inputs + column, (rows < end) & (column < inputs), 0)
            total = tl.dot(tl.trans(left), right, total, input_precision="ieee")
        inside = exists[:, None] & (column < inputs)
        tl.store(grad_weight + places[:, None] * inputs + column, total, inside)


def tiling(rows: int, element_size: int) -> dict[str, Any]:
    """A function of the shapes, since autotuning would start again for every batch size."""
    tile = min(128, max(16, triton.next_power_of_2(rows)))
    tile = 64 if 64 < rows <= 128 else tile
    # Few rows must be spread over many narrow tiles, or most of the GPU would have none.
    columns, inner_bytes, stages = (
        (32, 256, 4) if tile < 64 else (tile, 128, 4 if tile == 64 else 3)
    )
    return {
        "ROWS": tile,
        "COLUMNS": columns,
        "INNER": inner_bytes // element_size,
        "num_warps": 8 if tile == 128 else 4,
        "num_stages": stages,
    }


def product(
    x: Tensor, index: Tensor | None, right: Tensor, bias: Tensor | None, ends: Tensor
) -> Tensor:
    experts, inner, columns = right.shape
    rows = len(x if index is None else index)
    out = x.new_empty(rows, columns)
    tiles = tiling(rows // experts, x.element_size())
    grid = triton.cdiv(rows, tiles["ROWS"]) + experts + 1, triton.cdiv(columns, tiles["COLUMNS"])
    product_kernel[grid](
        x, index, right, bias, ends, out, experts, inner, columns, *right.stride(),
        GATHER=index is not None, BIAS=bias is not None, GROUPS=triton.next_power_of_2(experts + 1), **tiles,
    )  # fmt: skip
    return out


def gradients(grad: Tensor, x: Tensor, index: Tensor | None, ends: Tensor) -> tuple[Tensor, Tensor]:
    experts, outputs, inputs = len(ends) - 1, grad.size(1), x.size(1)
    grad_weight, grad_bias = x.new_empty(experts, outputs, inputs), x.new_empty(experts, outputs)
    tiles = tiling(outputs, x.element_size())
    grid = triton.cdiv(outputs, tiles["ROWS"]), 1 + triton.cdiv(inputs, tiles["COLUMNS"]), experts
    gradient_kernel[grid](
        grad,
        x,
        index,
        ends,
        grad_weight,
        grad_bias,
        outputs,
        inputs,
        GATHER=index is not None,
        **tiles,
    )
    return grad_weight, grad_bias
