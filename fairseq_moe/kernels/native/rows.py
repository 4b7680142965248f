"""Operations on each row of a matrix."""

import math

import numpy as np
from torch import Tensor

from fairseq_moe.kernels.native.kernel import Bools1, Floats1, Floats2, Ints1, Kernel
from fairseq_moe.kernels.native.launching import CURRENT, is_idle, launch, new
from fairseq_moe.kernels.native.vectors import LANES, load, maximum, save, total, vector

COST = 32  # Of an element, in a product's multiply-adds.


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out = new(*x.shape)
    arguments = CURRENT.idle, x.contiguous(), weight, bias, eps, out
    launch(_layer_norm, len(x), COST * x.numel(), *arguments)
    return out


@Kernel
def _layer_norm(
    start: int,
    stop: int,
    idle: Bools1,
    x: Floats2,
    weight: Floats1,
    bias: Floats1,
    eps: float,
    out: Floats2,
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        if is_idle(idle, row, len(x)):
            continue
        sums = squares = vector(0)
        for column in range(0, width, LANES):
            sums = sums + load(x, (row, column), 0)
        mean = total(sums) / np.float32(width)
        for column in range(0, width, LANES):
            centred = load(x, (row, column), mean) - mean
            squares = squares + centred * centred
        scale = 1 / math.sqrt(total(squares) / width + eps)
        for column in range(0, width, LANES):
            normal = (load(x, (row, column), 0) - mean) * scale
            save(out, (row, column), normal * load(weight, column, 0) + load(bias, column, 0))


def linear_mix(x: Tensor, factor: float, other: Tensor | None, floor: float, out: Tensor) -> Tensor:
    """`out = max(factor * x + other, floor)`"""
    other = x[:0] if other is None else other
    launch(_linear_mix, len(x), COST * x.numel(), CURRENT.idle, x, factor, other, floor, out)
    return out


@Kernel
def _linear_mix(
    start: int,
    stop: int,
    idle: Bools1,
    x: Floats2,
    factor: float,
    other: Floats2,
    floor: float,
    out: Floats2,
) -> None:
    for row in range(start, stop):
        if not is_idle(idle, row, len(x)):
            for column in range(0, x.shape[1], LANES):
                addend = load(other, (row, column), 0) if len(other) else vector(0)
                save(
                    out, (row, column), maximum(load(x, (row, column), 0) * factor + addend, floor)
                )


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    out = new(len(ids), table.size(1))
    launch(_look_up, len(ids), 0, CURRENT.idle, table, ids, out)
    return out


@Kernel
def _look_up(start: int, stop: int, idle: Bools1, table: Floats2, ids: Ints1, out: Floats2) -> None:
    for row in range(start, stop):
        if not is_idle(idle, row, len(ids)):
            exists = 0 <= ids[row] < len(table)
            for column in range(0, out.shape[1], LANES):
                values = load(table, (ids[row], column), 0) if exists else vector(math.nan)
                save(out, (row, column), values)
