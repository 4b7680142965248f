"""What the encoder and the decoder share: embeddings, a run of layers and a final norm."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.distributed import fsdp_wrap
from fairseq.modules import LayerNorm
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.moe import Hints, Routing
from fairseq_moe.moe.conversions import Unquantisable, refuse_tracing
from fairseq_moe.plugin.flags import ExpertPlan
from fairseq_moe.plugin.transformer.basics import Dropout
from fairseq_moe.plugin.transformer.layer import Context, Layer, LayerOutput
from fairseq_moe.plugin.transformer.layout import Layout
from fairseq_moe.plugin.transformer.positions import LearnedPositions, SinusoidalPositions
from fairseq_moe.search.cache import LayerCache


@dataclass
class StackOutput:
    x: Tensor
    states: list[Tensor] = field(default_factory=list)
    """The input, then each layer's output."""
    routings: dict[str, Routing] = field(default_factory=dict)
    """By layer name, for the MoE layers that ran."""
    source_attention: Tensor | None = None
    routing_key: Tensor | None = None
    """From the encoder: what the decoder is routed by. See `Stack.hints`."""


class Stack(Unquantisable):
    side: str

    def build(
        self, cfg: Any, plan: ExpertPlan, embed_tokens: nn.Embedding, max_length: int
    ) -> None:
        sizes, width = getattr(cfg, self.side), embed_tokens.embedding_dim
        self.max_length = max_length
        self.moe, self.languages = plan.moe, cfg.languages
        self.padding_idx: Any = embed_tokens.padding_idx
        self.layerdrop = sizes.layerdrop
        self.checkpoint_activations = cfg.checkpoint_activations
        self.offload_activations = cfg.offload_activations
        self.register_buffer("version", torch.tensor([3.0]))

        self.embed_tokens = embed_tokens
        self.embed_scale = 1.0 if cfg.no_scale_embedding else width**0.5
        self.embed_positions: nn.Module | None = None
        if sizes.learned_pos and not cfg.no_token_positional_embeddings:
            self.embed_positions = LearnedPositions(max_length, width)
        elif not (cfg.no_token_positional_embeddings or cfg.no_sinusoids):
            self.embed_positions = SinusoidalPositions(max_length, width)
        self.layernorm_embedding = (
            LayerNorm(width, export=cfg.export) if cfg.layernorm_embedding else None
        )
        self.dropout_module = Dropout(cfg.dropout, f"Transformer{self.side.title()}")

        expert_dim = plan.flags.moe_expert_ffn_dim or sizes.ffn_embed_dim
        self.layers = nn.ModuleList(
            fsdp_wrap(
                Layer(cfg, self.side, moe, expert_dim if moe else sizes.ffn_embed_dim),
                min_num_params=0 if cfg.checkpoint_activations else cfg.min_params_to_wrap,
            )
            for moe in plan.layers[self.side]
        )
        final_norm = sizes.normalize_before and not (
            self.side == "decoder" and cfg.no_decoder_final_norm
        )
        self.layer_norm = LayerNorm(width, export=cfg.export) if final_norm else None

    def max_positions(self) -> int:
        return self.max_length

    def layer_name(self, index: int) -> str:
        return f"{self.side}.layers.{index}"

    def embed(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        """Token ids (T) and their position vectors (T, D) or (1, D) -> (T, D)"""
        refuse_tracing()
        x = self.embed_scale * self.embed_tokens(tokens)
        if positions is not None:
            x = x + positions
        if self.layernorm_embedding is not None:
            x = self.layernorm_embedding(x)
        return self.dropout_module(x)

    def embed_batch(self, tokens: Tensor, layout: Layout) -> Tensor:
        """(B, L) -> (T, D)"""
        positions = None
        if self.embed_positions is not None:
            places = layout.pack(tokens.ne(self.padding_idx).cumsum(1) - 1)
            positions = self.embed_positions(places, layout.length)
        return self.embed(layout.pack(tokens), positions)

    def hints(self, ids: Tensor, layout: Layout, key: Tensor | None) -> Hints:
        """`key` is each sentence's language (B) or summary (B, D), or None to route by token."""
        if key is None and self.moe.router == "softmax":
            return Hints(ids)
        if key is not None and self.languages is not None:
            key = self.embed_tokens(on_device(self.languages.tags[self.side], key.device)[key])
        summaries = None if key is None else F.layer_norm(key.float(), key.shape[1:])
        return Hints(ids, layout.sentence_of_token(ids.device), summaries)

    def run_layers(
        self,
        x: Tensor,
        context: Context,
        source: Tensor | None = None,
        cache: Mapping[int, LayerCache] | None = None,
        alignment_layer: int | None = None,
        keep_states: bool = False,
    ) -> StackOutput:
        output = StackOutput(x, [x] if keep_states else [])
        for index in self._surviving_layers():
            layer_cache = None if cache is None else cache[index]
            x, routing, attention = self._run_layer(
                self.layers[index], x, source, context, layer_cache, index == alignment_layer
            )
            if keep_states:
                output.states.append(x)
            if routing is not None:
                output.routings[self.layer_name(index)] = routing
            if attention is not None:
                output.source_attention = attention
        output.x = x if self.layer_norm is None else self.layer_norm(x)
        return output

    def _surviving_layers(self) -> list[int]:
        if not (self.training and self.layerdrop):
            return list(range(len(self.layers)))
        draws = torch.rand(len(self.layers), device="cpu")
        if self.moe.expert_parallel_size > 1:  # All ranks must run the same layers.
            draws = draws.to(self.embed_tokens.weight.device)
            torch.distributed.broadcast(draws, 0)
        return [index for index, draw in enumerate(draws.tolist()) if draw > self.layerdrop]

    def _run_layer(self, layer: nn.Module, x: Tensor, *arguments: Any) -> LayerOutput:
        if not (self.checkpoint_activations and self.training and torch.is_grad_enabled()):
            return layer(x, *arguments)
        # Unlike fairseq's wrapper, torch's replays autocast and keeps the routing's gradients.
        offload = torch.autograd.graph.save_on_cpu(pin_memory=not x.is_cpu)
        with offload if self.offload_activations else nullcontext():
            return checkpoint(layer, x, *arguments, use_reentrant=False)
