"""Builds the blocks from a config, in fairseq's order, so that a seed gives fairseq's weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fairseq_moe.moe import MoELayer
from fairseq_moe.moe.experts import fc1_width
from fairseq_moe.transformer.activations import build_activation
from fairseq_moe.transformer.attention import Attention
from fairseq_moe.transformer.basics import Embedding, LayerNorm, Linear
from fairseq_moe.transformer.config import PADDING_ID, StackConfig, TransformerConfig
from fairseq_moe.transformer.decoder import Decoder
from fairseq_moe.transformer.encoder import Encoder
from fairseq_moe.transformer.layer import DenseNetwork, Layer
from fairseq_moe.transformer.positions import (
    LearnedPositions,
    SinusoidalPositions,
    marian_sinusoids,
)
from fairseq_moe.transformer.stack import Embedder

POSITIONS: dict[str, Callable[[int, int], nn.Module]] = {
    "sinusoidal": SinusoidalPositions,
    "marian": partial(SinusoidalPositions, formula=marian_sinusoids),
    "learned": LearnedPositions,
}


def build_stacks(
    config: TransformerConfig,
    encoder_class: type[Encoder],
    decoder_class: type[Decoder],
    wrap_layer: Callable[[Layer], nn.Module],
) -> tuple[Encoder | None, Decoder]:
    source_words = config.encoder and _embedding(config.encoder)
    shared = source_words if config.shared_embeddings == "all" else None
    target_words = shared or _embedding(config.decoder)

    def parts(stack: StackConfig, words: nn.Embedding, source_dim: int | None) -> tuple:
        embedder = _embedder(config, stack, words)
        layers = [
            wrap_layer(_layer(config, stack, source_dim, index in stack.moe_layers))
            for index in range(stack.layer_count)
        ]
        return embedder, layers, LayerNorm(stack.model_dim) if stack.final_norm else None

    encoder = None
    if config.encoder and source_words:
        encoder = encoder_class(
            *parts(config.encoder, source_words, None),
            route_by_sentence=config.moe.route_by == "sentence",
            **_options(config, config.encoder),
        )
    decoder = decoder_class(
        *parts(config.decoder, target_words, config.encoder.model_dim if config.encoder else None),
        projection=_projection(config.decoder.model_dim, config.output_dim),
        output_layer=_output_layer(config, target_words),
        starts_from_padding=config.starts_from_padding,
        **_options(config, config.decoder),
    )
    return encoder, decoder


def _options(config: TransformerConfig, stack: StackConfig) -> dict[str, Any]:
    return {
        "layerdrop": stack.layerdrop,
        "language_tags": stack.language_tags,
        "ranks_in_step": config.moe.expert_parallel_size > 1,
        "checkpoint_activations": config.checkpoint_activations,
        "offload_activations": config.offload_activations,
        "compiles": config.compile,
    }


def _embedding(stack: StackConfig) -> nn.Embedding:
    words = Embedding(stack.vocabulary_size, stack.embedding_dim, PADDING_ID)
    nn.init.normal_(words.weight, std=stack.embedding_dim**-0.5)
    nn.init.zeros_(words.weight[PADDING_ID])
    return words


def _embedder(config: TransformerConfig, stack: StackConfig, words: nn.Embedding) -> Embedder:
    width, positions = stack.model_dim, POSITIONS.get(stack.positions)
    return Embedder(
        words,
        scale=width**0.5 if config.scale_embeddings else 1.0,
        projection=_projection(stack.embedding_dim, width),
        positions=positions(stack.max_length, width) if positions else None,
        norm=LayerNorm(width) if config.normalize_embeddings else None,
        dropout_rate=config.dropout,
    )


def _layer(
    config: TransformerConfig, stack: StackConfig, source_dim: int | None, has_experts: bool
) -> Layer:
    width, hidden = stack.model_dim, stack.hidden_dim
    attention = partial(Attention, width, heads=stack.heads, dropout=config.attention_dropout)
    self_attention = attention(width)
    source_attention = attention(source_dim) if source_dim else None
    activation = build_activation(config.activation, config.activation_dropout)
    network = (
        MoELayer(width, stack.expert_hidden_dim, config.moe, activation, hidden)
        if has_experts
        else DenseNetwork(
            Linear(width, fc1_width(hidden, activation)), activation, Linear(hidden, width)
        )
    )
    return Layer(
        width,
        self_attention,
        source_attention,
        network,
        config.dropout,
        stack.normalize_before,
        config.compile,
    )


def _projection(in_features: int, out_features: int) -> Linear | None:
    if in_features == out_features:
        return None
    projection = Linear(in_features, out_features, bias=False)
    nn.init.xavier_uniform_(projection.weight)
    return projection


def _output_layer(config: TransformerConfig, words: nn.Embedding) -> Linear:
    if config.shared_embeddings == "none":
        layer = Linear(config.output_dim, config.output_size, config.output_bias)
        nn.init.normal_(layer.weight, std=config.output_dim**-0.5)
    else:
        layer = Linear(words.embedding_dim, words.num_embeddings, config.output_bias)
        layer.weight = words.weight
    return layer
