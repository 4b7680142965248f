"""The decoder: all positions at once, or one step at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from fairseq_moe.transformer.cache import LayerCache
from fairseq_moe.transformer.config import PADDING_ID
from fairseq_moe.transformer.layer import Context
from fairseq_moe.transformer.layout import Layout
from fairseq_moe.transformer.stack import Stack, StackOutput


@dataclass
class Source:
    """What the decoder reads of the encoder's output. A language model has none of it."""

    x: Tensor | None = None
    """(T, D) A cache needs it for the first step alone."""
    layout: Layout | None = None
    routing_key: Tensor | None = None

    @classmethod
    def of(cls, encoded: StackOutput) -> "Source":
        return cls(encoded.x, encoded.layout, encoded.routing_key)

    def select(self, sentences: Tensor) -> "Source":
        """For the steps after the first, when only these sentences go on."""
        layout, key = self.layout, self.routing_key
        if layout is not None and layout.visible is not None:
            layout = replace(layout, visible=layout.visible[sentences])
        return Source(None, layout, None if key is None else key[sentences])


class Step(NamedTuple):
    words: Tensor
    """(B, beams)"""
    positions: Tensor
    """(B, beams) All below `length`."""
    length: int
    layout: Layout
    visible: Tensor | None = None
    """(B, 1, beams, slots) The part of the cache that each hypothesis reads, if not all."""


class Decoder(Stack):
    side = "decoder"

    def __init__(
        self,
        *parts: Any,
        projection: nn.Module | None,
        output_layer: nn.Linear,
        starts_from_padding: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*parts, **options)
        self.project_out_dim = projection
        self.output_projection = output_layer
        self.starts_from_padding = starts_from_padding

    def embed(self, ids: Tensor, positions: Tensor, length: int) -> Tensor:
        if self.starts_from_padding:
            ids = ids.masked_fill(positions == 0, PADDING_ID)
        return super().embed(ids, positions, length)

    def decode(
        self,
        tokens: Tensor,
        source: Source,
        see_future: bool = False,
        keep_padding: bool = False,
        **wanted: Any,
    ) -> StackOutput:
        """Padded ids (B, L) -> the features that `output_projection` turns into logits.

        `wanted` are the last arguments of `run_layers`.
        """
        ids, positions, layout = self.pack(tokens, keep_padding)
        visible = layout.visible if see_future else layout.causal(ids.device)
        x = self.embed(ids, positions, layout.length)
        return self._features(x, ids, layout, visible, source, None, **wanted)

    def step(
        self, step: Step, source: Source, cache: Mapping[int, LayerCache], **wanted: Any
    ) -> StackOutput:
        """Like `decode`, for the last word of each hypothesis of each sentence."""
        ids, positions = step.layout.pack(step.words), step.layout.pack(step.positions)
        x = self.embed(ids, positions, step.length)
        return self._features(x, ids, step.layout, step.visible, source, cache, **wanted)

    def _features(
        self,
        x: Tensor,
        ids: Tensor,
        layout: Layout,
        visible: Tensor | None,
        source: Source,
        cache: Mapping[int, LayerCache] | None,
        **wanted: Any,
    ) -> StackOutput:
        context = Context(
            layout, visible, source.layout, self.hints(ids, layout, source.routing_key)
        )
        output = self.run_layers(x, context, source.x, cache, **wanted)
        if self.project_out_dim is not None:
            output.x = self.project_out_dim(output.x)
        return output
