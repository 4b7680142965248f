"""Our weights and settings, as a folder's."""

import re
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from fairseq_moe.checkpoints.file import EMBEDDINGS, OUTPUT, OUTPUT_BIAS, Weights
from fairseq_moe.checkpoints.foreign import frequency_settings, renamed
from fairseq_moe.checkpoints.hugging_face.formats import (
    ACTIVATIONS,
    FORMATS,
    WITH_EXPERTS,
    Format,
    write_json,
)
from fairseq_moe.errors import InputError, flag
from fairseq_moe.flags.declared import Flags
from fairseq_moe.moe.config import ROUTERS
from fairseq_moe.settings import SIDES
from fairseq_moe.text.coding import BOS, EOS, PAD


def write_model(weights: Weights, flags: Flags, folder: Path) -> None:
    model_type = _format_for(weights, flags)
    kind, flags = FORMATS[model_type], flags | frequency_settings(weights)
    tied = torch.equal(weights[OUTPUT], weights[EMBEDDINGS[0]])
    ids = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}
    ids["decoder_start_token_id"] = PAD if kind.fixed["moe_marian"] else EOS
    config = {theirs: flags[ours] for ours, (theirs, _) in kind.settings.items()} | {
        "model_type": model_type,
        "architectures": [kind.model_class],
        "vocab_size": len(weights[OUTPUT]),
        "activation_function": ACTIVATIONS[flags["activation_fn"]],
        "scale_embedding": not flags["no_scale_embedding"],
        "tie_word_embeddings": tied,
        "forced_eos_token_id": None,
        **{f"{side}_layerdrop": 0 for side in SIDES},
    }
    if model_type == WITH_EXPERTS:
        config["router_ignore_padding_tokens"] = True
    write_json(config | ids, folder / "config.json")
    longest = min(200, flags["max_target_positions"])
    search = {"num_beams": 5, "max_length": longest, "suppress_tokens": [PAD]}
    write_json(ids | search, folder / "generation_config.json")
    try:
        tensors = _their_tensors(weights, kind, tied, 1 - flags["moe_fom"])
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(code and int(code[1]), str(error)) from error
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # It ignores the umask.


def _their_tensors(weights: Weights, kind: Format, tied: bool, expert_gain: float) -> Weights:
    tensors = {"model.shared.weight": weights[EMBEDDINGS[0]]}
    if not tied:
        tensors |= {f"model.{key}": weights[key].clone() for key in EMBEDDINGS}
        tensors["lm_head.weight"] = weights[OUTPUT]
    dense_names = {**kind.names, ".fc": ".ffn.fc"} if kind.names else {}
    for key, tensor in weights.items():
        if key == OUTPUT_BIAS:
            tensors["final_logits_bias"] = tensor[None]
        elif ".moe_layer.experts." in key:
            layer, _, part = key.partition(".experts.")
            for index, expert in enumerate(tensor):
                name = renamed(f"model.{layer}.experts.{index}.{part}", kind.names)
                tensors[name] = expert * (expert_gain if part.startswith("fc2") else 1)
        elif key.endswith((".weight", ".bias")) and key not in (*EMBEDDINGS, OUTPUT):
            tensors["model." + renamed(key, dense_names)] = tensor.clone()
    return tensors


def _format_for(weights: Weights, flags: Flags) -> str:
    """If none fits, it names what the nearest lacks."""
    if EMBEDDINGS[0] not in weights:
        raise InputError("Hugging Face's formats cannot express --arch moe_transformer_lm.")
    has_experts = any(".moe_layer." in key for key in weights)
    lacks = {
        name: _other_layout(FORMATS[name], flags)
        for name in FORMATS
        if (name == WITH_EXPERTS) == has_experts
    }
    name = min(lacks, key=lambda name: ("Marian's layout" in lacks[name], len(lacks[name])))
    for obstacle in (*lacks[name], *_other_obstacles(weights, flags, has_experts)):
        raise InputError(f"Hugging Face's {FORMATS[name].title} cannot express {obstacle}.")
    return name


def _other_layout(kind: Format, flags: Flags) -> list[str]:
    return [
        "Marian's layout" if name == "moe_marian" else f"this value of {flag(name)}, {given}"
        for name, value in kind.fixed.items()
        if (given := flags.get(name) or False) != value
    ]


def _other_obstacles(weights: Weights, flags: Flags, has_experts: bool) -> list[str]:
    router, activation = flags["moe_router"], flags["activation_fn"]
    widths = {flags[f"{name}_dim"] for name in ("encoder_embed", "decoder_embed", "decoder_output")}
    hidden, dense = flags["moe_expert_ffn_dim"], {flags[f"{side}_ffn_embed_dim"] for side in SIDES}
    lengths = {flags[f"max_{side}_positions"] for side in ("source", "target")}
    obstacles = {
        f"--moe-router {router}": has_experts
        and (ROUTERS[router].evaluates_as or router) != "softmax",
        "--moe-expert-ffn-dim": has_experts and hidden and dense != {hidden},
        f"--activation-fn {activation}": activation not in ACTIVATIONS,
        "--no-decoder-final-norm": flags["decoder_normalize_before"]
        and flags.get("no_decoder_final_norm"),
        "a model that learnt without positions": flags.get("moe_no_sinusoids"),
        "unequally many learned positions": flags["encoder_learned_pos"] and len(lengths) > 1,
        "a decoder of another width": len(widths) > 1,
        "separate source and target embeddings": not torch.equal(
            *map(weights.__getitem__, EMBEDDINGS)
        ),
    }
    return [obstacle for obstacle, is_present in obstacles.items() if is_present]
