"""One transformer layer, for either side."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fairseq_moe.kernels.attention import attention_weights
from fairseq_moe.kernels.dropout import dropout
from fairseq_moe.moe import Hints, MoELayer, Routing
from fairseq_moe.transformer.attention import Attention
from fairseq_moe.transformer.basics import LayerNorm, Linear
from fairseq_moe.transformer.cache import LayerCache
from fairseq_moe.transformer.compiling import compiled
from fairseq_moe.transformer.dropout import Dropout
from fairseq_moe.transformer.layout import Layout


class DenseNetwork(NamedTuple):
    """Not a module, since fairseq's names put its parts directly in the layer."""

    fc1: Linear
    activation: nn.Module
    fc2: Linear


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

    def __init__(
        self,
        model_dim: int,
        self_attention: Attention,
        source_attention: Attention | None,
        network: DenseNetwork | MoELayer,
        dropout_rate: float,
        normalize_before: bool,
        compiles: bool = False,
    ) -> None:
        super().__init__()
        self.normalize_before, self.compiles = normalize_before, compiles
        self.dropout_module = Dropout(dropout_rate)
        # A saved optimiser knows the parameters by this order.
        self.self_attn = self_attention
        self.self_attn_layer_norm = LayerNorm(model_dim)
        if source_attention is not None:
            self.encoder_attn = source_attention
            self.encoder_attn_layer_norm = LayerNorm(model_dim)
        self.moe_layer = network if isinstance(network, MoELayer) else None
        if isinstance(network, DenseNetwork):
            self.fc1, self.activation, self.fc2 = network
        self.final_layer_norm = LayerNorm(model_dim)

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
        run = compiled(Layer._run) if self._is_captured(context) else Layer._run
        return run(self, x, source, context, cache, need_attention)

    def _is_captured(self, context: Context) -> bool:
        if not (self.compiles and self.training and torch.is_grad_enabled()):
            return False
        # torch would compile again for each size that is 0 or 1.
        layouts = filter(None, (context.layout, context.source_layout))
        return all(min(layout.sentences, layout.length) > 1 for layout in layouts)

    def _run(
        self,
        x: Tensor,
        source: Tensor | None,
        context: Context,
        cache: LayerCache | None,
        need_attention: bool,
    ) -> LayerOutput:
        layout, visible, source_layout, hints = context
        routing = attention = None

        y = self._enter(x, self.self_attn_layer_norm)
        queries, memory = self.self_attn.queries_keys_values(y, layout)
        if cache is not None:
            memory = cache.extend(memory)
        x = self._leave(
            x, self.self_attn(queries, memory, visible, layout), self.self_attn_layer_norm
        )

        if source_layout is not None:
            cache = cache or LayerCache()
            if cache.source is None:
                assert source is not None
                cache.source = self.encoder_attn.keys_values(source, source_layout)
            y = self._enter(x, self.encoder_attn_layer_norm)
            queries, visible = self.encoder_attn.queries(y, layout), source_layout.visible
            if need_attention:
                attention = attention_weights(queries.float(), cache.source[0].float(), visible)
            y = self.encoder_attn(queries, cache.source, visible, layout)
            x = self._leave(x, y, self.encoder_attn_layer_norm)

        y = self._enter(x, self.final_layer_norm)
        if self.moe_layer is None:
            y = self.fc2(self.activation(self.fc1(y)))
        else:
            y, routing = self.moe_layer(y, hints=hints)
        return LayerOutput(self._leave(x, y, self.final_layer_norm), routing, attention)
