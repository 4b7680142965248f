"""What a router remembers about the load of earlier updates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_moe.moe.config import MoEConfig


class BalanceState(nn.Module):
    bias: Tensor | None
    """(E) Added to the scores when experts are chosen, but not when they are weighted."""
    share: Tensor | None
    """(E) Each expert's share of first choices in the last update."""

    def __init__(self, config: MoEConfig) -> None:
        super().__init__()
        self.rate = config.bias_update_rate
        even = torch.full((config.expert_count,), 1 / config.expert_count, dtype=torch.float32)
        self.register_buffer("bias", torch.zeros_like(even) if self.rate else None)
        self.register_buffer("share", even if config.balance_scope == "update" else None)

    def update(self, load: Tensor, first_load: Tensor) -> None:
        """Call once after each update, with its (E) counts of all choices and of first choices."""
        if self.bias is not None:
            self.bias += self.rate * (load.sum() - len(load) * load).sign().to(self.bias)
        if self.share is not None:
            total = first_load.sum()  # Zero if LayerDrop skipped the layer.
            self.share = torch.where(total > 0, (first_load / total).to(self.share), self.share)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow the model's device but not its dtype: in bf16, 4 + 0.001 is 4."""

        def move(buffer: Tensor) -> Tensor:
            converted = fn(buffer)
            return converted if converted.dtype == buffer.dtype else buffer.to(converted.device)

        return super()._apply(move, recurse)
