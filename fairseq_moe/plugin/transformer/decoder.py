"""The decoder, behind fairseq's interface."""

from typing import Any

import torch
from fairseq.models import FairseqIncrementalDecoder
from torch import Tensor, nn

from fairseq_moe.plugin.flags import ExpertPlan
from fairseq_moe.plugin.transformer.basics import Linear
from fairseq_moe.plugin.transformer.layer import Context
from fairseq_moe.plugin.transformer.layout import Layout
from fairseq_moe.plugin.transformer.stack import Stack
from fairseq_moe.search.cache import RowCache


class Decoder(Stack, FairseqIncrementalDecoder):
    side = "decoder"

    def __init__(
        self, cfg: Any, plan: ExpertPlan, dictionary: Any, embed_tokens: nn.Embedding
    ) -> None:
        FairseqIncrementalDecoder.__init__(self, dictionary)
        self.build(cfg, plan, embed_tokens, cfg.max_target_positions)
        width, output_dim = cfg.decoder.embed_dim, cfg.decoder.output_dim
        self.project_out_dim = None
        if output_dim != width:
            self.project_out_dim = Linear(width, output_dim, bias=False)
            nn.init.xavier_uniform_(self.project_out_dim.weight)
        self.output_projection = Linear(output_dim, len(dictionary), bias=False)
        self.share_input_output_embed = cfg.share_decoder_input_output_embed
        if self.share_input_output_embed:
            self.output_projection.weight = embed_tokens.weight
        else:
            nn.init.normal_(self.output_projection.weight, std=output_dim**-0.5)

    def forward(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict[str, Any],
        incremental_state: dict | None = None,
        features_only: bool = False,
        src_lengths: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        x, extra = self.extract_features(
            prev_output_tokens, encoder_out, incremental_state, **options
        )
        return x if features_only else self.output_layer(x), extra

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict[str, Any],
        incremental_state: dict | None = None,
        full_context_alignment: bool = False,
        alignment_layer: int | None = None,
        alignment_heads: int | None = None,
        return_all_hiddens: bool = False,
        need_attn: bool = True,
    ) -> tuple[Tensor, dict[str, Any]]:
        """(B, L) -> (B, L, D), or with an incremental state the last position, (B, 1, D)."""
        source_layout = Layout.of(encoder_out["encoder_padding_mask"][0])
        source = source_layout.pack(encoder_out["encoder_out"][0].transpose(0, 1))
        if incremental_state is None:
            cache = None
            layout = Layout.of(prev_output_tokens.eq(self.padding_idx))
            visible = layout.visible if full_context_alignment else _causal(layout, source.device)
            ids, x = layout.pack(prev_output_tokens), self.embed_batch(prev_output_tokens, layout)
        else:
            cache = incremental_state.setdefault(self, RowCache()).layers
            layout, visible, ids = (
                Layout(len(prev_output_tokens), 1),
                None,
                prev_output_tokens[:, -1],
            )
            x = self.embed_step(ids, prev_output_tokens.size(1))
        hints = self.hints(ids, layout, next(iter(encoder_out.get("routing_key", ())), None))
        context = Context(layout, visible, source_layout, hints)

        if need_attn and alignment_layer is None:
            alignment_layer = len(self.layers) - 1
        output = self.run_layers(x, context, source, cache, alignment_layer, return_all_hiddens)
        x = self.project(output.x)
        attention = output.source_attention
        return layout.unpack(x), {
            "attn": [None if attention is None else attention[:, :alignment_heads].mean(1).to(x)],
            "inner_states": [layout.unpack(state).transpose(0, 1) for state in output.states],
            "routings": encoder_out.get("routings", {}) | output.routings,
        }

    def embed_step(self, words: Tensor, length: int) -> Tensor:
        """The last words (T) of hypotheses of one length -> (T, D)"""
        if self.embed_positions is None:
            return self.embed(words, None)
        return self.embed(words, self.embed_positions(words.new_full((1,), length - 1), length))

    def project(self, x: Tensor) -> Tensor:
        return x if self.project_out_dim is None else self.project_out_dim(x)

    def output_layer(self, features: Tensor) -> Tensor:
        return self.output_projection(features)

    def reorder_incremental_state_scripting(
        self, incremental_state: dict, new_order: Tensor
    ) -> None:
        self.reorder_incremental_state(incremental_state, new_order)

    def reorder_incremental_state(self, incremental_state: dict, new_order: Tensor) -> None:
        if cache := incremental_state.get(self):
            cache.select(new_order)


def _causal(layout: Layout, device: torch.device) -> Tensor:
    past = torch.ones(layout.length, layout.length, dtype=torch.bool, device=device).tril()
    return past if layout.visible is None else past & layout.visible
