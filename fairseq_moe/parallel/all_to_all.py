"""An all-to-all with a gradient. torch's public one is deprecated, and its successor is private."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    """Rank r of the group gets the next `sent[r]` rows, and gives `received[r]`."""
    return _AllToAll.apply(rows, sent, received, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        output = rows.new_empty(sum(received), rows.size(1))
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None
