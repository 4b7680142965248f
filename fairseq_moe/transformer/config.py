"""All that it takes to build a model."""

from dataclasses import dataclass, field
from typing import Literal

from fairseq_moe.moe import MoEConfig

PADDING_ID = 1


@dataclass(frozen=True)
class StackConfig:
    """An encoder or a decoder."""

    vocabulary_size: int
    embedding_dim: int
    model_dim: int
    hidden_dim: int
    expert_hidden_dim: int
    heads: int
    layer_count: int
    moe_layers: tuple[int, ...]
    """The layers, from 0, that have experts in place of a dense network."""
    max_length: int = 1024
    positions: Literal["sinusoidal", "learned", "marian", "none"] = "sinusoidal"
    normalize_before: bool = False
    final_norm: bool = False
    layerdrop: float = 0.0
    language_tags: tuple[int, ...] = ()
    """For routing by language: the id of each language's tag."""


@dataclass(frozen=True)
class TransformerConfig:
    encoder: StackConfig | None
    """None for a language model."""
    decoder: StackConfig
    output_dim: int
    output_size: int
    """The number of words that it scores."""
    moe: MoEConfig = field(default_factory=MoEConfig)
    activation: str = "relu"
    shared_embeddings: Literal["none", "decoder", "all"] = "none"
    """Which embeddings are also the weights of the output layer."""
    output_bias: bool = False
    starts_from_padding: bool = False
    """Whether the decoder reads padding's embedding in place of its first word, as Marian's does."""
    scale_embeddings: bool = True
    normalize_embeddings: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    checkpoint_activations: bool = False
    offload_activations: bool = False
    compile: bool = False

    @property
    def stacks(self) -> dict[str, StackConfig]:
        """By the name that their parameters start with."""
        return (
            {"encoder": self.encoder, "decoder": self.decoder}
            if self.encoder
            else {"decoder": self.decoder}
        )
