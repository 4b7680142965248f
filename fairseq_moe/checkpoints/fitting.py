"""Brings a state dict, ours or stock fairseq's, into the shape that a model expects."""

import re

import torch

from fairseq_moe.checkpoints.file import OUTPUT, Weights
from fairseq_moe.checkpoints.migrations import MARKER
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.text.dictionaries import advice_on_data
from fairseq_moe.transformer.model import Transformer

# PyPI's fairseq saves a second copy of each encoder layer's weights, and early ones their sinusoids.
UNUSED = re.compile(
    r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)|\.embed_positions\.weights$"
)
EARLY_NORMS = {
    "encoder": ("self_attn", "final"),
    "decoder": ("self_attn", "encoder_attn", "final"),
}


def fit_to(model: Transformer, weights: Weights) -> None:
    for key in [key for key in weights if UNUSED.search(key) or key.endswith(MARKER)]:
        del weights[key]
    _upgrade_early_names(weights)
    if model.config.shared_embeddings != "none" and "decoder.embed_tokens.weight" in weights:
        weights.setdefault(OUTPUT, weights["decoder.embed_tokens.weight"])
    for side, stack in model.config.stacks.items():
        require_vocabulary_size(weights, side, stack.vocabulary_size)
    for name, layer in model.moe_layers().items():
        if f"{name}.fc1.weight" in weights:
            raise SettingError(
                f"the checkpoint's {name} is dense, but the model has experts there; "
                "give --moe-freq the checkpoint's value, which is 0 for a dense model."
            )
        # A run may take up a way of balancing, or give up the shares, which steer only its loss.
        prefix, balance = f"{name}.moe_layer.router.balance.", layer.router.balance
        if balance.share is None:
            weights.pop(f"{prefix}share", None)
        for key, start in balance.state_dict(prefix=prefix).items():
            weights.setdefault(key, start)


def _upgrade_early_names(weights: Weights) -> None:
    """Those from before fairseq 0.10, as in its WMT19 models."""
    for key in list(weights):
        if joined := re.fullmatch(r"(.*_attn)\.in_proj_(weight|bias)", key):
            for name, part in zip("qkv", weights.pop(key).chunk(3), strict=True):
                weights[f"{joined[1]}.{name}_proj.{joined[2]}"] = part
        elif norm := re.fullmatch(r"((encoder|decoder)\..*)\.layer_norms\.(\d)\.(\w+)", key):
            name = EARLY_NORMS[norm[2]][int(norm[3])]
            weights[f"{norm[1]}.{name}_layer_norm.{norm[4]}"] = weights.pop(key)
        elif key == "decoder.embed_out":
            weights[OUTPUT] = weights.pop(key)
    for side in (side for side in EARLY_NORMS if f"{side}.embed_tokens.weight" in weights):
        weights.setdefault(f"{side}.version", torch.tensor([3.0]))


def require_vocabulary_size(weights: Weights, side: str, size: int) -> None:
    """All that can be checked of a checkpoint that does not hold its dictionaries."""
    saved = weights.get(f"{side}.embed_tokens.weight")
    if saved is not None and len(saved) != size:
        raise InputError(
            f"the data's dictionary has {size:,} entries, and the model's {side} has "
            f"{len(saved):,}; {advice_on_data(has_grown=size > len(saved))}."
        )


def keep_layers(weights: Weights, side: str, kept: list[int]) -> None:
    """Renumber these layers from 0 and drop the others, unless that has been done already."""
    if f"{side}.layers.{len(kept)}.final_layer_norm.bias" not in weights:
        return
    layers = {key: weights.pop(key) for key in list(weights) if key.startswith(f"{side}.layers.")}
    for key, tensor in layers.items():
        _, _, index, rest = key.split(".", 3)
        if int(index) in kept:
            weights[f"{side}.layers.{kept.index(int(index))}.{rest}"] = tensor
