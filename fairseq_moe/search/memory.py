"""What one model holds for each place."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from fairseq_moe.kernels.dtypes import autocast
from fairseq_moe.kernels.memory import zeros
from fairseq_moe.transformer.attention import Attention
from fairseq_moe.transformer.cache import SlotCache
from fairseq_moe.transformer.config import PADDING_ID
from fairseq_moe.transformer.decoder import Source, Step
from fairseq_moe.transformer.layout import Layout
from fairseq_moe.transformer.model import Transformer


class Memory(NamedTuple):
    """Each layer's keys and values lie together, so one copy moves a sentence in all layers."""

    target: Tensor
    """(S, layers, 2, L, B, H, d)"""
    source: Tensor
    """(S, layers, 2, source length, H, d)"""
    source_visible: Tensor
    """(S, source length)"""
    routing_key: Tensor
    """(S, D), or (S, 0) to route by token."""

    @classmethod
    def empty(
        cls, model: Transformer, beam: int, places: int, length: int, source_length: int
    ) -> "Memory":
        """On a CPU, what is never written takes no memory."""
        sizes, like = model.config.decoder, autocast(model.decoder.embed_tokens.weight[:0])

        def by_layer(*slots: int) -> Tensor:
            heads = sizes.heads, sizes.model_dim // sizes.heads
            return zeros((sizes.layer_count, 2, places, *slots, *heads), like).movedim(2, 0)

        widths = {"token": 0, "language": sizes.embedding_dim, "sentence": sizes.model_dim}
        return cls(
            by_layer(length, beam),
            by_layer(source_length),
            like.new_ones(places, source_length, dtype=torch.bool),
            like.new_zeros(places, widths[model.config.moe.route_by], dtype=torch.float32),
        )

    def encode(
        self, model: Transformer, tokens: Tensor, languages: Tensor | None, keep_padding: bool
    ) -> None:
        """Fill all places from sources that are padded on the right, (S, source length)."""
        encoded = model.encoder.encode(tokens, languages, keep_padding=keep_padding)
        parts = [
            part.transpose(1, 2)
            for layer in model.decoder.layers
            for part in cast(Attention, layer.encoder_attn).keys_values(encoded.x, encoded.layout)
        ]
        torch.stack(parts, out=self.source.movedim(0, 2).flatten(0, 1))
        torch.ne(tokens, PADDING_ID, out=self.source_visible)
        if encoded.routing_key is not None:
            self.routing_key.copy_(model.decoder.key_vectors(encoded.routing_key))

    def logits(self, model: Transformer, step: Step, source_length: int) -> Tensor:
        """(T, V). It reads as much of the caches as `step.visible` and `source_length` span."""
        assert step.visible is not None
        length = step.visible.size(-1) // step.words.size(1)
        targets = self.target[:, :, :, :length].movedim(0, 2).flatten(0, 1).unbind()
        sources = (
            self.source[:, :, :, :source_length].permute(1, 2, 0, 4, 3, 5).flatten(0, 1).unbind()
        )
        cache = {
            index // 2: SlotCache(
                (sources[index], sources[index + 1]),
                (targets[index], targets[index + 1]),
                step.positions,
            )
            for index in range(0, len(targets), 2)
        }
        visible = self.source_visible[:, None, None, :source_length]
        source = Source(
            layout=Layout(len(visible), source_length, None, visible) if source_length else None,
            routing_key=self.routing_key if self.routing_key.size(1) else None,
        )
        return model.decoder.output_projection(model.decoder.step(step, source, cache).x)
