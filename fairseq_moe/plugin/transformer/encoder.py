"""The encoder, behind fairseq's interface."""

from typing import Any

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

    def encode(self, src_tokens: Tensor, keep_states: bool = False) -> tuple[StackOutput, Layout]:
        layout = Layout.of(src_tokens.eq(self.padding_idx))
        context = Context(layout, layout.visible)
        x = self.embed_batch(src_tokens, context)
        return self.run_layers(x, context, keep_states=keep_states), layout

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        return_all_hiddens: bool = False,
    ) -> dict[str, Any]:
        """(B, L) -> fairseq's dictionary, whose states are (L, B, D), plus `routings`."""
        output, layout = self.encode(src_tokens, return_all_hiddens)
        return {
            "encoder_out": [layout.unpack(output.x).transpose(0, 1)],
            "encoder_padding_mask": [src_tokens.eq(self.padding_idx)],
            "encoder_states": [layout.unpack(state).transpose(0, 1) for state in output.states],
            "routings": output.routings,
        }

    def reorder_encoder_out(self, encoder_out: dict[str, Any], new_order: Tensor) -> dict[str, Any]:
        batch_dims = {"encoder_out": 1, "encoder_padding_mask": 0, "encoder_states": 1}
        return {
            key: [tensor.index_select(dim, new_order) for tensor in encoder_out[key]]
            for key, dim in batch_dims.items()
        }
