"""Grouped products on torch's `grouped_mm`, which takes no bias and leaves spare rows unwritten."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _expert_of_row(ends: Tensor, rows: int) -> Tensor:
    return torch.searchsorted(
        ends, torch.arange(rows, device=ends.device, dtype=ends.dtype), right=True
    )


def product(
    x: Tensor, index: Tensor | None, right: Tensor, bias: Tensor | None, ends: Tensor
) -> Tensor:
    rows = x if index is None else x.index_select(0, index)
    output = F.grouped_mm(rows, right, offs=ends[:-1])
    experts = _expert_of_row(ends, len(rows))
    if bias is not None:
        output += bias.index_select(0, experts.clamp_max(len(bias) - 1))
    return output.masked_fill_((experts == len(right))[:, None], 0)


def gradients(grad: Tensor, x: Tensor, index: Tensor | None, ends: Tensor) -> tuple[Tensor, Tensor]:
    rows = x if index is None else x.index_select(0, index)
    members = (
        _expert_of_row(ends, len(rows)) == torch.arange(len(ends) - 1, device=ends.device)[:, None]
    )
    grad_weight = F.grouped_mm(grad.T, rows, offs=ends[:-1])
    # Some GPUs leave an empty group's gradient unwritten.
    return grad_weight.masked_fill_(~members.any(1)[:, None, None], 0), members.to(
        grad.dtype
    ) @ grad
