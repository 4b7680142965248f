"""One transformer layer, for either side."""

from typing import Any, NamedTuple

from fairseq.modules import LayerNorm
from torch import Tensor, nn

from fairseq_moe.kernels.dropout import dropout
from fairseq_moe.moe import Hints, MoEConfig, MoELayer, Routing
from fairseq_moe.plugin.transformer.attention import Attention
from fairseq_moe.plugin.transformer.basics import Activation, Dropout, Linear
from fairseq_moe.plugin.transformer.layout import Layout
from fairseq_moe.search.cache import LayerCache


class Context(NamedTuple):
    """What all layers of a stack know about the batch."""

    layout: Layout
    visible: Tensor | None
    """The mask of self-attention."""
    source_layout: Layout | None
    hints: Hints


class LayerOutput(NamedTuple):
    x: Tensor
    routing: Routing | None
    source_attention: Tensor | None


class Layer(nn.Module):
    """Self-attention, attention to the source in a decoder, then a dense network or experts."""

    def __init__(self, cfg: Any, side: str, moe: MoEConfig | None, hidden_dim: int) -> None:
        super().__init__()
        sizes = getattr(cfg, side)
        width, heads = sizes.embed_dim, sizes.attention_heads
        stock_name = f"Transformer{side.title()}LayerBase"
        self.normalize_before = sizes.normalize_before
        self.dropout_module = Dropout(cfg.dropout, stock_name)

        self.self_attn = Attention(width, width, heads, cfg.attention_dropout)
        self.self_attn_layer_norm = LayerNorm(width, export=cfg.export)
        if side == "decoder":
            self.encoder_attn = Attention(
                width, cfg.encoder.embed_dim, heads, cfg.attention_dropout
            )
            self.encoder_attn_layer_norm = LayerNorm(width, export=cfg.export)

        activation_dropout = Dropout(cfg.activation_dropout or cfg.relu_dropout, stock_name)
        activation = Activation(str(cfg.activation_fn), activation_dropout)
        self.moe_layer = (
            MoELayer(width, hidden_dim, moe, activation, sizes.ffn_embed_dim) if moe else None
        )
        if moe is None:
            self.fc1 = Linear(width, hidden_dim)
            self.activation = activation
            self.fc2 = Linear(hidden_dim, width)
        self.final_layer_norm = LayerNorm(width, export=cfg.export)

    def _enter(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.normalize_before else x

    def _leave(self, x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
        x = dropout(update, self.dropout_module.rate, residual=x)
        return x if self.normalize_before else norm(x)

    def forward(
        self,
        x: Tensor,
        source: Tensor | None,
        context: Context,
        cache: LayerCache | None = None,
        need_attention: bool = False,
    ) -> LayerOutput:
        """`x` and `source` are packed, (T, D). A cache supplies and gains keys and values."""
        layout, visible, source_layout, hints = context
        routing = attention = None

        y = self._enter(x, self.self_attn_layer_norm)
        memory = self.self_attn.keys_values(y, layout)
        if cache is not None:
            memory = cache.extend(memory)
        x = self._leave(x, self.self_attn(y, layout, memory, visible), self.self_attn_layer_norm)

        if source_layout is not None:
            cache = cache or LayerCache()
            if cache.source is None:
                assert source is not None
                cache.source = self.encoder_attn.keys_values(source, source_layout)
            y = self._enter(x, self.encoder_attn_layer_norm)
            arguments = y, layout, cache.source, source_layout.visible
            if need_attention:
                attention = self.encoder_attn.weights(*arguments)
            x = self._leave(x, self.encoder_attn(*arguments), self.encoder_attn_layer_norm)

        y = self._enter(x, self.final_layer_norm)
        if self.moe_layer is None:
            y = self.fc2(self.activation(self.fc1(y)))
        else:
            y, routing = self.moe_layer(y, hints=hints)
        return LayerOutput(self._leave(x, y, self.final_layer_norm), routing, attention)
