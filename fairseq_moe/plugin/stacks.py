"""The encoder and the decoder behind fairseq's interfaces, which pass padded tensors."""

from dataclasses import dataclass, field
from typing import Any

import torch
from fairseq.models import FairseqEncoder, FairseqIncrementalDecoder
from torch import Tensor

from fairseq_moe.plugin.target_languages import TargetLanguages
from fairseq_moe.transformer.cache import RowCache
from fairseq_moe.transformer.config import PADDING_ID
from fairseq_moe.transformer.decoder import Decoder, Source, Step
from fairseq_moe.transformer.encoder import Encoder
from fairseq_moe.transformer.layout import Layout
from fairseq_moe.transformer.stack import StackOutput

# The axis that counts sentences, in each tensor of fairseq's `encoder_out`.
SENTENCE_AXES = {"encoder_out": 1, "encoder_padding_mask": 0, "encoder_states": 1, "routing_key": 0}


def _time_first(output: StackOutput, tensors: list[Tensor]) -> list[Tensor]:
    """Each (T, D) -> (L, B, D)"""
    return [output.layout.unpack(tensor).transpose(0, 1) for tensor in tensors]


class EncoderAdapter(Encoder, FairseqEncoder):
    max_length: int
    languages: TargetLanguages | None = None

    def max_positions(self) -> int:
        return self.max_length

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        return_all_hiddens: bool = False,
    ) -> dict[str, Any]:
        """(B, L) -> fairseq's `encoder_out`, plus `routings`."""
        languages = self.languages.find(src_tokens, None) if self.languages else None
        output = self.encode(src_tokens, languages, return_all_hiddens)
        return {
            "encoder_out": _time_first(output, [output.x]),
            "encoder_padding_mask": [src_tokens == PADDING_ID],
            "encoder_states": _time_first(output, output.states),
            "routing_key": [] if output.routing_key is None else [output.routing_key],
            "routings": output.routings,
        }

    def reorder_encoder_out(self, encoder_out: dict[str, Any], new_order: Tensor) -> dict[str, Any]:
        return {
            key: [tensor.index_select(axis, new_order) for tensor in encoder_out[key]]
            for key, axis in SENTENCE_AXES.items()
        }


@dataclass
class _Progress:
    """Our part of fairseq's `incremental_state`."""

    source: Source
    cache: RowCache = field(default_factory=RowCache)


class DecoderAdapter(Decoder, FairseqIncrementalDecoder):
    max_length: int
    onnx_trace = False

    def max_positions(self) -> int:
        return self.max_length

    def forward(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict[str, Any] | None = None,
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
        encoder_out: dict[str, Any] | None = None,
        incremental_state: dict | None = None,
        alignment_heads: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """(B, L) -> (B, L, D), or with an incremental state the last position, (B, 1, D)."""
        wanted = self.wanted(**options)
        if incremental_state is None:
            output = self.decode(prev_output_tokens, _source(encoder_out), **wanted)
        else:
            if self not in incremental_state:
                incremental_state[self] = _Progress(_source(encoder_out))
            state, position = incremental_state[self], prev_output_tokens.size(1) - 1
            wanted.pop("see_future")
            words = prev_output_tokens[:, position:]
            step = Step(words, torch.full_like(words, position), position + 1, Layout(*words.shape))
            output = self.step(step, state.source, state.cache.layers, **wanted)
        output.routings = (encoder_out or {}).get("routings", {}) | output.routings
        return self.padded(output, alignment_heads)

    def wanted(
        self,
        full_context_alignment: bool = False,
        alignment_layer: int | None = None,
        return_all_hiddens: bool = False,
    ) -> dict[str, Any]:
        """fairseq's options, as those of `decode`."""
        return {
            "see_future": full_context_alignment,
            "alignment_layer": len(self.layers) - 1 if alignment_layer is None else alignment_layer,
            "keep_states": return_all_hiddens,
        }

    def padded(
        self, output: StackOutput, alignment_heads: int | None
    ) -> tuple[Tensor, dict[str, Any]]:
        """The features (B, L, D), and fairseq's extras plus `routings`."""
        attention = output.source_attention
        if attention is not None:
            attention = attention[:, :alignment_heads].mean(1).to(output.x)
        return output.layout.unpack(output.x), {
            "attn": [attention],
            "inner_states": _time_first(output, output.states),
            "routings": output.routings,
        }

    def output_layer(self, features: Tensor) -> Tensor:
        return self.output_projection(features)

    def reorder_incremental_state(self, incremental_state: dict, new_order: Tensor) -> None:
        if state := incremental_state.get(self):
            state.source = state.source.select(new_order)
            state.cache.select(new_order)

    reorder_incremental_state_scripting = reorder_incremental_state


def _source(encoder_out: dict[str, Any] | None) -> Source:
    if not encoder_out:
        return Source()
    layout = Layout.of(encoder_out["encoder_padding_mask"][0])
    x = layout.pack(encoder_out["encoder_out"][0].transpose(0, 1))
    return Source(x, layout, next(iter(encoder_out.get("routing_key", ())), None))
