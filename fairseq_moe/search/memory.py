"""What one model holds for each place."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from fairseq_moe.kernels.attention import picks
from fairseq_moe.kernels.counting import counting
from fairseq_moe.kernels.dtypes import autocast
from fairseq_moe.kernels.memory import zeros
from fairseq_moe.search.beams import Beams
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
        like = like.float() if like.is_cpu else like  # As its attention is.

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

    def logits(self, model: Transformer, beams: Beams) -> Tensor:
        """(S B, V), for the idle rows too."""
        (places, beam), length = beams.idle.shape, beams.visible.size(2)
        padding = beams.idle.flatten() if model.config.moe.router_class.reads_one_token else None
        length = min(length, model.config.decoder.max_length)
        layout, visible = Layout(places, beam, padding=padding), beams.visible[:, None].flatten(3)
        step = Step(beams.words, beams.positions, length, layout, visible)
        source_visible = self.source_visible[:, None, None]
        return self._run(model, step, beams.positions, source_visible, self.routing_key)

    def trimmed_logits(self, model: Transformer, beams: Beams, layout: Layout) -> Tensor:
        """(T, V), for the rows of `layout`. Each reads only its own keys and values."""
        places, _, _, length, beam, heads, _ = self.target.shape
        owners, positions = (
            layout.sentence_of_token(self.target.device),
            layout.pack(beams.positions),
        )
        reached = counting(int(positions.max()) + 1, owners.device)
        ancestors = layout.pack(beams.visible[:, :, : len(reached)]).byte().argmax(2)
        slots = (owners[:, None] * length + reached) * beam + ancestors
        visible = picks(slots, reached <= positions[:, None], heads, places * length * beam)

        real = self.source_visible[owners]
        read = counting(int(real.sum(1).max()), owners.device)
        source_slots = owners[:, None] * real.size(1) + read
        source_visible = picks(source_slots, real[:, : len(read)], heads, places * real.size(1))

        words, rows = layout.pack(beams.words)[:, None], Layout(len(owners), 1)
        step = Step(words, positions[:, None], len(reached), rows, visible)
        where = slots.gather(1, step.positions)[:, 0]
        return self._run(model, step, where, source_visible, self.routing_key[owners])

    def _run(
        self, model: Transformer, step: Step, where: Tensor, source_visible: Tensor, key: Tensor
    ) -> Tensor:
        targets = self.target.movedim(0, 2).flatten(0, 1).unbind()
        sources = self.source.permute(1, 2, 0, 4, 3, 5).flatten(0, 1).unbind()
        cache = {
            n // 2: SlotCache((sources[n], sources[n + 1]), (targets[n], targets[n + 1]), where)
            for n in range(0, len(targets), 2)
        }
        places, length = self.source_visible.shape
        layout = Layout(places, length, visible=source_visible) if length else None
        source = Source(layout=layout, routing_key=key if key.size(1) else None)
        return model.decoder.output_projection(model.decoder.step(step, source, cache).x)
