"""Multi-head attention over packed tokens."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fairseq_moe.kernels import hardware
from fairseq_moe.kernels.attention import attend
from fairseq_moe.kernels.linear import linear
from fairseq_moe.transformer.basics import Linear
from fairseq_moe.transformer.cache import KeysValues
from fairseq_moe.transformer.dropout import Dropout
from fairseq_moe.transformer.layout import Layout


class Attention(nn.Module):
    def __init__(self, model_dim: int, memory_dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout_module = Dropout(dropout)
        # Built and initialised in fairseq's order, so that a seed gives fairseq's weights.
        self.k_proj = Linear(memory_dim, model_dim)
        self.v_proj = Linear(memory_dim, model_dim)
        self.q_proj = Linear(model_dim, model_dim)
        self.out_proj = Linear(model_dim, model_dim)
        gain = 2**-0.5 if memory_dim == model_dim else 1.0
        for projection in (self.k_proj, self.v_proj, self.q_proj):
            nn.init.xavier_uniform_(projection.weight, gain)
        nn.init.xavier_uniform_(self.out_proj.weight)
        nn.init.zeros_(self.out_proj.bias)

    def _by_head(self, x: Tensor, layout: Layout, *projections: Linear) -> list[Tensor]:
        """(T, D) -> (B, H, L, d) for each projection."""
        # Joining the weights takes two operations, which only a backward pass repays.
        if len(projections) > 1 and self.training and hardware.pays_per_operation(x.device):
            weight = torch.cat([projection.weight for projection in projections])
            bias = torch.cat([projection.bias for projection in projections])
            joined = layout.unpack(linear(x, weight, bias), len(projections), self.heads, -1)
            parts: Iterable[Tensor] = joined.unbind(2)
        else:
            parts = (layout.unpack(projection(x), self.heads, -1) for projection in projections)
        return [part.transpose(1, 2) for part in parts]

    def queries(self, x: Tensor, layout: Layout) -> Tensor:
        return self._by_head(x, layout, self.q_proj)[0]

    def keys_values(self, memory: Tensor, layout: Layout) -> KeysValues:
        keys, values = self._by_head(memory, layout, self.k_proj, self.v_proj)
        return keys, values

    def queries_keys_values(self, x: Tensor, layout: Layout) -> tuple[Tensor, KeysValues]:
        keys, values, queries = self._by_head(x, layout, self.k_proj, self.v_proj, self.q_proj)
        return queries, (keys, values)

    def forward(
        self, queries: Tensor, memory: KeysValues, visible: Tensor | None, layout: Layout
    ) -> Tensor:
        """(B, H, Q, d) -> (T, D)"""
        mixed = attend(queries, *memory, visible, self.dropout_module.rate)
        return self.out_proj(layout.pack(mixed.transpose(1, 2)).flatten(1))
