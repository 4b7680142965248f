"""What transformers calls our weights and settings, and which values each of its models has."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_moe.errors import InputError
from fairseq_moe.flags.declared import Flags
from fairseq_moe.settings import SIDES

# Ours, then theirs with its default.
SETTINGS: dict[str, tuple[str, Any]] = {
    "encoder_embed_dim": ("d_model", 1024),
    "decoder_embed_dim": ("d_model", 1024),
    "max_source_positions": ("max_position_embeddings", 1024),
    "max_target_positions": ("max_position_embeddings", 1024),
    "dropout": ("dropout", 0.1),
    "attention_dropout": ("attention_dropout", 0.0),
    "activation_dropout": ("activation_dropout", 0.0),
    **{f"{side}_layers": (f"{side}_layers", 12) for side in SIDES},
    **{f"{side}_attention_heads": (f"{side}_attention_heads", 16) for side in SIDES},
    **{f"{side}_ffn_embed_dim": (f"{side}_ffn_dim", 4096) for side in SIDES},
}
OF_EXPERTS = {
    "moe_expert_count": ("num_experts", 128),
    "moe_eom": ("moe_token_dropout", 0.2),
    **{f"{side}_moe_freq": (f"{side}_sparse_step", 4) for side in SIDES},
}
ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "swish", "tanh", "linear")},
    "gelu_accurate": "gelu_new",
}
OF_BART = {"activation_function": "gelu", "scale_embedding": False}
OF_M2M = {"activation_function": "relu", "scale_embedding": True, "attention_dropout": 0.1}


def _layout(pre_norm: bool = False, like_bart: bool = False, marian: bool = False) -> Flags:
    return {
        **{f"{side}_normalize_before": pre_norm for side in SIDES},
        **{f"{side}_learned_pos": like_bart for side in SIDES},
        "layernorm_embedding": like_bart,
        "no_token_positional_embeddings": False,
        "moe_marian": marian,
    }


class Format(NamedTuple):
    title: str
    model_class: str
    fixed: Flags
    """The only values that it has. Unset counts as false."""
    defaults: dict[str, Any] = OF_BART
    settings: dict[str, tuple[str, Any]] = SETTINGS
    names: Mapping[str, str] = {}
    """Parts of the names of weights: ours, then theirs."""


WITH_EXPERTS = "nllb-moe"
FORMATS = {
    "m2m_100": Format("M2M-100", "M2M100ForConditionalGeneration", _layout(pre_norm=True), OF_M2M),
    "mbart": Format(
        "mBART", "MBartForConditionalGeneration", _layout(pre_norm=True, like_bart=True)
    ),
    "bart": Format("BART", "BartForConditionalGeneration", _layout(like_bart=True)),
    "marian": Format("Marian", "MarianMTModel", _layout(marian=True)),
    WITH_EXPERTS: Format(
        "NLLB-MoE",
        "NllbMoeForConditionalGeneration",
        _layout(pre_norm=True)
        | {"moe_top_k": 2, "moe_expert_groups": 1, "moe_route_by": "token", "moe_cmr": False}
        | {"moe_shared_experts": 0, "moe_bias_update_rate": 0.0},
        OF_M2M,
        SETTINGS | OF_EXPERTS,
        {
            ".moe_layer.router.": ".ffn.router.classifier.",
            ".moe_layer.experts.": ".ffn.experts.expert_",
            ".encoder_attn": ".cross_attention",
            ".final_layer_norm.": ".ff_layer_norm.",
        },
    ),
}


def read_json(path: Path, is_optional: bool = False) -> dict[str, Any]:
    """null counts as unsaid."""
    if is_optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or is not JSON.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object.")
    return {key: value for key, value in content.items() if value is not None}


def write_json(content: Any, path: Path) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding="utf-8")
