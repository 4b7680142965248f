"""What the encoder and the decoder share: embeddings, a run of layers and a final norm."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fairseq_moe.kernels.transfer import constant
from fairseq_moe.moe import Hints, Routing
from fairseq_moe.moe.conversions import Unquantisable, refuse_tracing
from fairseq_moe.transformer.cache import LayerCache
from fairseq_moe.transformer.config import PADDING_ID
from fairseq_moe.transformer.dropout import Dropout
from fairseq_moe.transformer.layer import Context, LayerOutput
from fairseq_moe.transformer.layout import Layout


class Embedder(NamedTuple):
    """From ids to the first layer's input. fairseq's names put its parts directly in the stack."""

    tokens: nn.Embedding
    scale: float
    projection: nn.Module | None
    positions: nn.Module | None
    norm: nn.Module | None
    dropout_rate: float


@dataclass
class StackOutput:
    x: Tensor
    """(T, D) A row for each token, as `layout` says."""
    layout: Layout
    states: list[Tensor] = field(default_factory=list)
    """If asked for: the input, then each layer's output."""
    routings: dict[str, Routing] = field(default_factory=dict)
    """By layer name, for the MoE layers that have run."""
    source_attention: Tensor | None = None
    """If asked for, (B, H, L, source length)."""
    routing_key: Tensor | None = None
    """From the encoder: what the decoder is routed by. See `Stack.hints`."""


class Stack(Unquantisable):
    side: str

    def __init__(
        self,
        embedder: Embedder,
        layers: Sequence[nn.Module],
        final_norm: nn.Module | None,
        *,
        layerdrop: float = 0.0,
        language_tags: tuple[int, ...] = (),
        ranks_in_step: bool = False,
        checkpoint_activations: bool = False,
        offload_activations: bool = False,
        compiles: bool = False,
    ) -> None:
        """`ranks_in_step` has all ranks drop the same layers, as they must if they share experts."""
        nn.Module.__init__(self)  # Not `super`, which may be a framework's base class.
        self.register_buffer("version", torch.tensor([3.0]))
        self.embed_tokens, self.embed_scale = embedder.tokens, embedder.scale
        self.project_in_dim, self.embed_positions = embedder.projection, embedder.positions
        self.layernorm_embedding = embedder.norm
        self.dropout_module = Dropout(embedder.dropout_rate)
        self.layers = nn.ModuleList(layers)
        self.layer_norm = final_norm
        self.layerdrop, self.ranks_in_step = layerdrop, ranks_in_step
        self.language_tags = language_tags
        self.checkpoint_activations = checkpoint_activations
        self.offload_activations = offload_activations
        self.compiles = compiles

    def layer_name(self, index: int) -> str:
        return f"{self.side}.layers.{index}"

    def pack(self, tokens: Tensor, keep_padding: bool) -> tuple[Tensor, Tensor, Layout]:
        """Padded ids (B, L) -> the rows' ids (T), their positions (T), and the way back."""
        refuse_tracing()
        padding = tokens == PADDING_ID
        layout = Layout.of(padding, keep_padding, self.compiles and self.training)
        positions = (~padding).cumsum(1).sub_(1).clamp_min_(0)
        return layout.pack(tokens), layout.pack(positions), layout

    def embed(self, ids: Tensor, positions: Tensor, length: int) -> Tensor:
        """Ids (T), and their positions (T), all below `length` -> (T, D)"""
        x = self.embed_scale * self.embed_tokens(ids)
        if self.project_in_dim is not None:
            x = self.project_in_dim(x)
        if self.embed_positions is not None:
            x = x + self.embed_positions(positions, length)
        if self.layernorm_embedding is not None:
            x = self.layernorm_embedding(x)
        return self.dropout_module(x)

    def key_vectors(self, key: Tensor) -> Tensor:
        """Each sentence's language (B) or summary (B, D) -> (B, D)"""
        if key.is_floating_point():
            return key
        return self.embed_tokens(constant(self.language_tags, key.device)[key])

    def hints(self, ids: Tensor, layout: Layout, key: Tensor | None) -> Hints:
        """`key` is as for `key_vectors`, or None to route by token."""
        summaries = None
        if key is not None:
            vectors = self.key_vectors(key).float()
            summaries = F.layer_norm(vectors, vectors.shape[1:])
        return Hints(ids, layout.sentence_of_token(ids.device), summaries, layout.padding)

    def run_layers(
        self,
        x: Tensor,
        context: Context,
        source: Tensor | None = None,
        cache: Mapping[int, LayerCache] | None = None,
        alignment_layer: int | None = None,
        keep_states: bool = False,
    ) -> StackOutput:
        output = StackOutput(x, context.layout, [x] if keep_states else [])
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
        if self.ranks_in_step:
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
