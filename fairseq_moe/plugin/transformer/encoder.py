"""The encoder, behind fairseq's interface."""

from typing import Any

import torch
from fairseq.models import FairseqEncoder
from torch import Tensor, nn

from fairseq_moe.plugin.flags import ExpertPlan
from fairseq_moe.plugin.transformer.layer import Context
from fairseq_moe.plugin.transformer.layout import Layout
from fairseq_moe.plugin.transformer.stack import Stack, StackOutput


class Encoder(Stack, FairseqEncoder):
    side = "encoder"

    def __init__(
        self, cfg: Any, plan: ExpertPlan, dictionary: Any, embed_tokens: nn.Embedding
    ) -> None:
        FairseqEncoder.__init__(self, dictionary)
        self.build(cfg, plan, embed_tokens, cfg.max_source_positions)

    def encode(
        self, src_tokens: Tensor, target_tokens: Tensor | None = None, keep_states: bool = False
    ) -> tuple[StackOutput, Layout]:
        """`target_tokens` serve only to tell the target language."""
        layout = Layout.of(src_tokens.eq(self.padding_idx))
        x = self.embed_batch(src_tokens, layout)
        languages = (
            None if self.languages is None else self.languages.find(src_tokens, target_tokens)
        )

        def routing_key(tokens: Tensor) -> Tensor | None:
            # The sum does as well as the mean, since it is normalised next.
            return (
                layout.unpack(tokens).sum(1, dtype=torch.float32)
                if self.moe.route_by == "sentence"
                else languages
            )

        hints = self.hints(layout.pack(src_tokens), layout, routing_key(x))
        output = self.run_layers(
            x, Context(layout, layout.visible, None, hints), keep_states=keep_states
        )
        output.routing_key = routing_key(output.x)
        return output, layout

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        return_all_hiddens: bool = False,
        target_tokens: Tensor | None = None,
    ) -> dict[str, Any]:
        """(B, L) -> fairseq's dictionary, whose states are (L, B, D), plus `routings`."""
        output, layout = self.encode(src_tokens, target_tokens, return_all_hiddens)
        return {
            "encoder_out": [layout.unpack(output.x).transpose(0, 1)],
            "encoder_padding_mask": [src_tokens.eq(self.padding_idx)],
            "encoder_states": [layout.unpack(state).transpose(0, 1) for state in output.states],
            "routing_key": [] if output.routing_key is None else [output.routing_key],
            "routings": output.routings,
        }

    def reorder_encoder_out(self, encoder_out: dict[str, Any], new_order: Tensor) -> dict[str, Any]:
        batch_dims = {
            "encoder_out": 1,
            "encoder_padding_mask": 0,
            "encoder_states": 1,
            "routing_key": 0,
        }
        return {
            key: [tensor.index_select(dim, new_order) for tensor in encoder_out[key]]
            for key, dim in batch_dims.items()
        }
