"""Grouped products as a loop of plain ones, each written in place. The host reads `ends`."""

import torch
from torch import Tensor

from fairseq_moe.kernels.dtypes import widened
from fairseq_moe.kernels.product import is_plain, rounded_product


def product(
    x: Tensor, index: Tensor | None, right: Tensor, bias: Tensor | None, ends: Tensor
) -> Tensor:
    return product_by_sizes(_rows(x, index), right, bias, _sizes(ends))


def product_by_sizes(rows: Tensor, right: Tensor, bias: Tensor | None, sizes: list[int]) -> Tensor:
    output = rows.new_empty(rows.size(0), right.size(2))
    inputs, outputs = _split(rows, sizes), _split(output, sizes)
    outputs[-1].zero_()
    plain = is_plain(rows, right.mT)  # Small products are short enough to feel each Python call.
    for expert, size in enumerate(sizes):
        if not size:
            continue
        operands, out = (inputs[expert], right[expert]), outputs[expert]
        if not plain:
            rounded_product(*operands, None if bias is None else bias[expert], out)
        elif bias is None:
            torch.mm(*operands, out=out)
        else:
            torch.addmm(bias[expert], *operands, out=out)
    return output


def gradients(grad: Tensor, x: Tensor, index: Tensor | None, ends: Tensor) -> tuple[Tensor, Tensor]:
    sizes, rows, wide = _sizes(ends), _rows(x, index), widened(grad)
    grad_weight = x.new_empty(len(sizes), grad.size(1), x.size(1))
    grad_bias = wide.new_empty(grad_weight.shape[:2])
    plain = is_plain(rows, grad_weight)
    groups = zip(_split(wide, sizes), _split(rows, sizes), grad_weight, grad_bias, strict=False)
    for grads, inputs, weight_out, bias_out in groups:  # A sum over no rows is zero.
        if plain:
            torch.mm(grads.T, inputs, out=weight_out)
        else:
            rounded_product(grads.T, inputs, None, weight_out)
        torch.sum(grads, 0, out=bias_out)
    return grad_weight, grad_bias.to(x.dtype)


def _rows(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index)


def _sizes(ends: Tensor) -> list[int]:
    bounds = ends.tolist()
    return [end - start for start, end in zip([0, *bounds], bounds[:-1], strict=False)]


def _split(rows: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """Each group's rows, then those left over."""
    return rows.split_with_sizes([*sizes, len(rows) - sum(sizes)])
