"""The encoder."""

from typing import Any

import torch
from torch import Tensor

from fairseq_moe.transformer.layer import Context
from fairseq_moe.transformer.stack import Stack, StackOutput


class Encoder(Stack):
    side = "encoder"

    def __init__(self, *parts: Any, route_by_sentence: bool = False, **options: Any) -> None:
        super().__init__(*parts, **options)
        self.route_by_sentence = route_by_sentence

    def encode(
        self,
        tokens: Tensor,
        languages: Tensor | None = None,
        keep_states: bool = False,
        keep_padding: bool = False,
    ) -> StackOutput:
        """Padded ids (B, L). For routing by language, `languages` (B) index `language_tags`."""
        ids, positions, layout = self.pack(tokens, keep_padding)
        x = self.embed(ids, positions, layout.length)

        def routing_key(states: Tensor) -> Tensor | None:
            if not self.route_by_sentence:
                return languages
            # The sum does as well as the mean, since it is normalised next.
            return layout.unpack(states).sum(1, dtype=torch.float32)

        context = Context(layout, layout.visible, None, self.hints(ids, layout, routing_key(x)))
        output = self.run_layers(x, context, keep_states=keep_states)
        output.routing_key = routing_key(output.x)
        return output
