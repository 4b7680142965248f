"""A folder's weights and settings, as ours."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fairseq_moe.checkpoints.file import EMBEDDINGS, OUTPUT, OUTPUT_BIAS, Weights
from fairseq_moe.checkpoints.foreign import renamed
from fairseq_moe.checkpoints.hugging_face.formats import (
    ACTIVATIONS,
    FORMATS,
    read_json,
)
from fairseq_moe.checkpoints.reading import read_tensors
from fairseq_moe.errors import InputError
from fairseq_moe.flags.declared import Flags

OUR_ACTIVATIONS = {theirs: ours for ours, theirs in ACTIVATIONS.items()} | {"silu": "swish"}


def read_config(folder: Path) -> dict[str, Any]:
    """With transformers' defaults."""
    config = read_json(folder / "config.json")
    if (kind := FORMATS.get(str(config.get("model_type")))) is None:
        known = ", ".join(each.title for each in FORMATS.values())
        raise InputError(f"{folder} holds a {config.get('model_type')} model, not one of {known}.")
    config = dict(kind.settings.values()) | kind.defaults | config
    starts_otherwise = config.get("decoder_start_token_id") != config.get("pad_token_id")
    obstacles = {
        "a router bias": config.get("router_bias"),
        "an activation that moe_transformer lacks": config["activation_function"]
        not in OUR_ACTIVATIONS,
        "a vocabulary for each side": not config.get("share_encoder_decoder_embeddings", True),
        "a decoder that does not start from padding": kind.fixed["moe_marian"] and starts_otherwise,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise InputError(f"{folder} has {obstacle}, so it cannot be imported.")
    return config


def flags_of(config: dict[str, Any]) -> Flags:
    kind = FORMATS[config["model_type"]]
    flags = kind.fixed | {ours: config[theirs] for ours, (theirs, _) in kind.settings.items()}
    return flags | {
        "moe_freq": 0,
        "activation_fn": OUR_ACTIVATIONS[config["activation_function"]],
        "no_scale_embedding": not config["scale_embedding"],
        "share_all_embeddings": config.get("tie_word_embeddings", True),
    }


def read_weights(folder: Path, config: dict[str, Any]) -> Weights:
    """They stay mapped from their files. Each expert has its own."""
    kind = FORMATS[config["model_type"]]
    names = {theirs: ours for ours, theirs in kind.names.items()} | {".ffn.": "."}
    weights = {renamed(key.removeprefix("model."), names): each for key, each in _tensors(folder)}
    weights |= _embeddings(weights, folder, config.get("tie_word_embeddings", True))
    bias = weights.pop("final_logits_bias", weights[OUTPUT].new_zeros(1, len(weights[OUTPUT])))
    if kind.fixed["moe_marian"]:  # Its positions are not learnt, though some files hold them.
        weights = {key: each for key, each in weights.items() if ".embed_positions." not in key}
        weights[OUTPUT_BIAS] = bias[0]
    elif bias.any():
        raise InputError(f"{folder} has a final_logits_bias, so it cannot be imported.")
    return weights


def _embeddings(weights: Weights, folder: Path, are_tied: bool) -> Weights:
    """It removes them under their own names."""
    keys = "shared.weight", *EMBEDDINGS, "lm_head.weight"
    found = {key: weights.pop(key) for key in keys if key in weights}
    if not found or not (are_tied or "lm_head.weight" in found):
        raise InputError(f"{folder} lacks its embeddings.")
    shared, own = next(iter(found.values())), {} if are_tied else found
    inputs = {key: own.get(key, shared) for key in EMBEDDINGS}
    return inputs | {OUTPUT: own.get("lm_head.weight", shared)}


def _tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    is_old = any(folder.glob("pytorch_model*.bin*")) and not any(folder.glob("model*.safetensors*"))
    stem = "pytorch_model.bin" if is_old else "model.safetensors"
    index = read_json(folder / f"{stem}.index.json", is_optional=True)
    paths = [folder / name for name in sorted(set(index.get("weight_map", {0: stem}).values()))]
    for path in paths:
        if not path.is_file():
            raise InputError(f"the shard {path} is missing.")
    for path in paths:
        try:
            yield from (read_tensors(path) if is_old else load_file(path)).items()
        except SafetensorError as error:
            raise InputError(f"{path} is truncated or is not a safetensors file.") from error
