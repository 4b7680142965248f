"""The whole model: a decoder, with an encoder unless it is a language model."""

from typing import Any, cast

from torch import Tensor, nn

from fairseq_moe.kernels import hardware
from fairseq_moe.moe import MoELayer
from fairseq_moe.transformer.config import TransformerConfig
from fairseq_moe.transformer.decoder import Decoder, Source
from fairseq_moe.transformer.encoder import Encoder
from fairseq_moe.transformer.factory import build_stacks
from fairseq_moe.transformer.layer import Layer
from fairseq_moe.transformer.stack import Stack, StackOutput


class Transformer(nn.Module):
    encoder_class, decoder_class = Encoder, Decoder

    def __init__(self, config: TransformerConfig) -> None:
        nn.Module.__init__(self)  # Not `super`, which may be a framework's base class.
        self.config = config
        encoder, decoder = build_stacks(
            config, self.encoder_class, self.decoder_class, self.wrap_layer
        )
        if encoder is not None:
            self.encoder = encoder
        self.decoder = decoder

    def wrap_layer(self, layer: Layer) -> nn.Module:
        """A subclass may shard each layer here, before the next is built."""
        return layer

    def features(
        self,
        source: Tensor | None,
        previous: Tensor,
        languages: Tensor | None = None,
        allow_padding: bool = False,
        **wanted: Any,
    ) -> StackOutput:
        """Padded ids (B, L) of each side -> the decoder's output, with every layer's routing.

        With `allow_padding` these may keep rows of padding, which spares a GPU two waits.
        """
        keep = allow_padding and self.config.moe.skips_padding
        keep = keep and hardware.pays_per_operation(previous.device)
        if source is None:
            return self.decoder.decode(previous, Source(), keep_padding=keep, **wanted)
        encoded = self.encoder.encode(source, languages, keep_padding=keep)
        output = self.decoder.decode(previous, Source.of(encoded), keep_padding=keep, **wanted)
        output.routings = encoded.routings | output.routings
        return output

    def forward(
        self, source: Tensor | None, previous: Tensor, languages: Tensor | None = None
    ) -> Tensor:
        """The logits (T, V) of the real tokens of `previous`."""
        return self.decoder.output_projection(self.features(source, previous, languages).x)

    def stacks(self) -> dict[str, Stack]:
        return {side: getattr(self, side) for side in self.config.stacks}

    def moe_layers(self) -> dict[str, MoELayer]:
        """By the name of the transformer layer, in order."""
        return {
            stack.layer_name(index): cast(MoELayer, stack.layers[index].moe_layer)
            for side, stack in self.stacks().items()
            for index in self.config.stacks[side].moe_layers
        }

    def parameter_counts(self) -> tuple[int, int]:
        """All of them, on all ranks, and those that one token uses."""
        moe, layers = self.config.moe, self.moe_layers().values()
        local = sum(weight.numel() for layer in layers for weight in layer.experts.parameters())
        others = sum(weight.numel() for weight in self.parameters()) - local
        experts = local * moe.expert_parallel_size
        return others + experts, others + experts // moe.expert_count * moe.top_k
