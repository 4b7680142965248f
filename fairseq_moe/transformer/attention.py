"""Multi-head attention over packed tokens."""

from torch import Tensor, nn

from fairseq_moe.kernels.attention import attend, attention_weights
from fairseq_moe.transformer.cache import KeysValues
from fairseq_moe.transformer.dropout import Dropout
from fairseq_moe.transformer.layout import Layout
from fairseq_moe.transformer.linear import Linear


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

    def _by_head(self, tokens: Tensor, layout: Layout) -> Tensor:
        """(T, D) -> (B, H, L, d)"""
        return layout.unpack(tokens, self.heads, -1).transpose(1, 2)

    def keys_values(self, memory: Tensor, layout: Layout) -> KeysValues:
        return self._by_head(self.k_proj(memory), layout), self._by_head(
            self.v_proj(memory), layout
        )

    def forward(
        self, x: Tensor, layout: Layout, memory: KeysValues, visible: Tensor | None
    ) -> Tensor:
        """(T, D) -> (T, D)"""
        query = self._by_head(self.q_proj(x), layout)
        mixed = attend(query, *memory, visible, self.dropout_module.rate)
        return self.out_proj(layout.pack(mixed.transpose(1, 2)).flatten(1))

    def weights(
        self, x: Tensor, layout: Layout, memory: KeysValues, visible: Tensor | None
    ) -> Tensor:
        """The probabilities (B, H, Q, L) behind `forward`, for alignments."""
        query = self._by_head(self.q_proj(x), layout)
        return attention_weights(query.float(), memory[0].float(), visible)
