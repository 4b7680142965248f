"""Reads and writes a Hugging Face NLLB-MoE folder."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from fairseq_moe.checkpoints.file import EMBEDDINGS, OUTPUT, Weights
from fairseq_moe.checkpoints.foreign import ExpertStacker, frequency_settings, renamed
from fairseq_moe.checkpoints.reading import read_tensors
from fairseq_moe.errors import InputError, flag
from fairseq_moe.moe.config import ROUTERS
from fairseq_moe.settings import SIDES

# Ours, then theirs.
NAMES = {
    ".moe_layer.router.": ".ffn.router.classifier.",
    ".moe_layer.experts.": ".ffn.experts.expert_",
    ".encoder_attn": ".cross_attention",
    ".final_layer_norm.": ".ff_layer_norm.",
}
SETTINGS = {
    "encoder_embed_dim": "d_model",
    "decoder_embed_dim": "d_model",
    "max_source_positions": "max_position_embeddings",
    "max_target_positions": "max_position_embeddings",
    "moe_expert_count": "num_experts",
    "moe_eom": "moe_token_dropout",
    **{key: key for key in ("dropout", "attention_dropout", "activation_dropout")},
    **{
        f"{side}_{ours}": f"{side}_{theirs}"
        for side in SIDES
        for ours, theirs in {
            "layers": "layers",
            "attention_heads": "attention_heads",
            "ffn_embed_dim": "ffn_dim",
            "moe_freq": "sparse_step",
        }.items()
    },
}
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_accurate": "gelu_new",
    "tanh": "tanh",
    "linear": "linear",
}
# The format's only values. Unset counts as false.
FIXED = {
    "encoder_normalize_before": True,
    "decoder_normalize_before": True,
    "moe_top_k": 2,
    "moe_expert_groups": 1,
    "moe_route_by": "token",
    **dict.fromkeys(
        (
            "encoder_learned_pos",
            "decoder_learned_pos",
            "no_token_positional_embeddings",
            "layernorm_embedding",
            "no_decoder_final_norm",
            "moe_shared_experts",
            "moe_bias_update_rate",
            "moe_cmr",
        ),
        False,
    ),
}


def read_folder(folder: Path) -> tuple[Weights, dict[str, Any]]:
    """Our weights and settings."""
    config = _read_json(folder / "config.json")
    activations = {theirs: ours for ours, theirs in ACTIVATIONS.items()}
    if config.get("model_type") != "nllb-moe" or not config.keys() >= set(SETTINGS.values()):
        raise InputError(f"{folder}/config.json does not describe an NLLB-MoE model.")
    if config.get("router_bias") or config.get("activation_function") not in activations:
        raise InputError(f"{folder} has a router bias or an activation that moe_transformer lacks.")

    weights: Weights = {}
    stacker, names = ExpertStacker(config["num_experts"], weights), {b: a for a, b in NAMES.items()}
    for shard in _shards(folder):
        for key, tensor in shard.items():
            stacker.add(renamed(key.removeprefix("model."), names | {".ffn.": "."}), tensor)
    stacker.require_all()
    found = [
        weights.pop(key)
        for key in ("shared.weight", *EMBEDDINGS, "lm_head.weight")
        if key in weights
    ]
    if not found:
        raise InputError(f"{folder} holds no embeddings.")
    tied = config.get("tie_word_embeddings", True)
    weights |= dict.fromkeys(EMBEDDINGS, found[0]) | {OUTPUT: found[0 if tied else -1]}
    weights |= {f"{side}.version": torch.tensor([3.0]) for side in SIDES}
    return weights, FIXED | {ours: config[theirs] for ours, theirs in SETTINGS.items()} | {
        "activation_fn": activations[config["activation_function"]],
        "no_scale_embedding": not config.get("scale_embedding", True),
        "share_all_embeddings": tied,
        "moe_shared_experts": 0,
        "moe_bias_update_rate": 0.0,
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or is not JSON.") from error


def _shards(folder: Path) -> Iterator[Weights]:
    stem = "model.safetensors" if any(folder.glob("model*.safetensors*")) else "pytorch_model.bin"
    index = folder / f"{stem}.index.json"
    paths = [
        folder / name
        for name in (
            sorted(set(_read_json(index)["weight_map"].values())) if index.exists() else [stem]
        )
    ]
    for path in paths:
        if not path.is_file():
            raise InputError(f"the shard {path} is missing.")
    for path in tqdm(paths, desc="shards", disable=None):
        try:
            yield load_file(path) if path.suffix == ".safetensors" else read_tensors(path)
        except SafetensorError as error:
            raise InputError(f"{path} is truncated or is not a safetensors file.") from error


def write_folder(weights: Weights, settings: dict[str, Any], folder: Path) -> None:
    _require_expressible(weights, settings)
    settings = settings | frequency_settings(weights)
    tied = torch.equal(weights[OUTPUT], weights[EMBEDDINGS[0]])
    tensors = {"model.shared.weight": weights[EMBEDDINGS[0]]}
    if not tied:
        tensors |= {f"model.{key}": weights[key].clone() for key in EMBEDDINGS}
        tensors["lm_head.weight"] = weights[OUTPUT]
    for key, tensor in weights.items():
        if ".moe_layer.experts." in key:
            layer, _, part = key.partition(".experts.")
            scaled = tensor * (1 - settings["moe_fom"]) if part.startswith("fc2") else tensor
            for index, expert in enumerate(scaled):
                tensors["model." + renamed(f"{layer}.experts.{index}.{part}", NAMES)] = (
                    expert.clone()
                )
        elif key.endswith((".weight", ".bias")) and key not in (*EMBEDDINGS, OUTPUT):
            tensors["model." + renamed(key, NAMES | {".fc": ".ffn.fc"})] = tensor.contiguous()
    try:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(code and int(code[1]), str(error)) from error

    config = {theirs: settings[ours] for ours, theirs in SETTINGS.items()} | {
        "model_type": "nllb-moe",
        "architectures": ["NllbMoeForConditionalGeneration"],
        "vocab_size": len(weights[OUTPUT]),
        "activation_function": ACTIVATIONS[settings["activation_fn"]],
        "scale_embedding": not settings["no_scale_embedding"],
        "tie_word_embeddings": tied,
        "encoder_layerdrop": 0,
        "decoder_layerdrop": 0,
        "second_expert_policy": "all",
        "moe_eval_capacity_token_fraction": 1.0,
        "router_ignore_padding_tokens": True,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _require_expressible(weights: Weights, settings: dict[str, Any]) -> None:
    if EMBEDDINGS[0] not in weights:
        raise InputError("Hugging Face's NLLB-MoE cannot express --arch moe_transformer_lm.")
    router, activation = settings["moe_router"], settings["activation_fn"]
    widths = {
        settings[f"{name}_dim"] for name in ("encoder_embed", "decoder_embed", "decoder_output")
    }
    hidden, dense = (
        settings.get("moe_expert_ffn_dim"),
        {settings[f"{side}_ffn_embed_dim"] for side in SIDES},
    )
    given = {name: settings.get(name) or False for name in FIXED}
    obstacles = [
        *(
            (given[name] != FIXED[name], f"this value of {flag(name)}, {given[name]}")
            for name in FIXED
        ),
        ((ROUTERS[router].evaluates_as or router) != "softmax", f"--moe-router {router}"),
        (activation not in ACTIVATIONS, f"--activation-fn {activation}"),
        (settings.get("moe_no_sinusoids"), "a model that learnt without positions"),
        (len(widths) > 1, "a decoder of another width"),
        (hidden and dense != {hidden}, "--moe-expert-ffn-dim"),
        (
            not torch.equal(*(weights[key] for key in EMBEDDINGS)),
            "separate source and target embeddings",
        ),
    ]
    for present, obstacle in obstacles:
        if present:
            raise InputError(f"Hugging Face's NLLB-MoE cannot express {obstacle}.")
