"""Turns the command line, a hydra recipe or a checkpoint's settings into one checked Namespace."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import cache
from typing import Any

from fairseq import checkpoint_utils
from fairseq.models.transformer import TransformerModel
from omegaconf import OmegaConf, open_dict

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import SettingError, flag
from fairseq_moe.plugin.flags import FLAGS, SIDES, ExpertPlan, layer_origins, origins_key

# Stock transformer flags that this model does not implement.
UNSUPPORTED = (
    "adaptive_input",
    "adaptive_softmax_cutoff",
    "adaptive_softmax_dropout",
    "base_layers",
    "char_inputs",
    "cross_self_attention",
    "decoder_xformers_att_config",
    "encoder_xformers_att_config",
    "no_cross_attention",
    "quant_noise_pq",
    "quant_noise_scalar",
    "tie_adaptive_proj",
    "tie_adaptive_weights",
)
OUR_KEYS = {*FLAGS, *map(origins_key, SIDES)}


def as_namespace(settings: Any) -> Namespace:
    """fairseq's architecture functions need one: in a DictConfig a missing key reads as None."""
    if isinstance(settings, Namespace):
        return settings
    values = OmegaConf.to_container(settings, resolve=True)
    for group in (*SIDES, "quant_noise"):
        values |= {f"{group}_{key}": value for key, value in values.pop(group, {}).items()}
    return Namespace(**{key: value for key, value in values.items() if value is not None})


def complete(settings: Any, fill_sizes: Callable[[Namespace], None]) -> None:
    """Fill in every default, in place, and refuse what cannot work. Safe to repeat."""
    args = as_namespace(settings)
    if args is not settings:  # No parser has seen a recipe's keys.
        _refuse_unknown(vars(args), _model_keys())
    if getattr(args, "moe_top1_expert", False):
        vars(args).setdefault("moe_top_k", 1)
    for name, declared in FLAGS.items():
        vars(args).setdefault(name, declared.default)
    fill_sizes(args)
    vars(args).setdefault("base_layers", 0)  # The trainer reads it when it saves.
    for side in SIDES:
        _spell_layers_to_keep(args, side)
    _refuse_unsupported(args)
    ExpertPlan.from_args(args)
    store(settings, vars(args))


def apply_layers_to_keep(settings: Any) -> None:
    """Pruning renumbers the layers, so remember where they were: that decides which are MoE."""
    args = as_namespace(settings)
    if not any(getattr(args, f"{side}_layers_to_keep", None) for side in SIDES):
        return
    for side in SIDES:
        origins = layer_origins(args, side)
        # Given one side only, fairseq would discard every layer of the other.
        keep = getattr(args, f"{side}_layers_to_keep", None) or ",".join(
            map(str, range(len(origins)))
        )
        indices = sorted(map(int, keep.split(",")))
        if not 0 <= indices[0] <= indices[-1] < len(origins):
            raise SettingError(
                f"--{side}-layers-to-keep {keep} names a layer that does not exist; "
                f"use 0 to {len(origins) - 1}."
            )
        kept = [origins[index] for index in indices]
        store(
            settings,
            {origins_key(side): kept, f"{side}_layers": len(kept), f"{side}_layers_to_keep": keep},
        )


def store(settings: Any, values: dict[str, Any]) -> None:
    if isinstance(settings, Namespace):
        vars(settings).update(values)
        return
    with open_dict(settings):
        for group in (*SIDES, "quant_noise"):
            settings.pop(group, None)
        for key, value in values.items():
            settings[key] = value


def _spell_layers_to_keep(args: Namespace, side: str) -> None:
    """The parser gives a list, but fairseq's pruning reads a string."""
    keep = getattr(args, f"{side}_layers_to_keep")
    if isinstance(keep, int | list | tuple):
        indices = [keep] if isinstance(keep, int) else keep
        setattr(args, f"{side}_layers_to_keep", ",".join(map(str, indices)))


@around(checkpoint_utils, "overwrite_args_by_name")
def _check_overrides(overwrite: Function, cfg: Any, overrides: dict[str, Any]) -> None:
    """fairseq ignores a misspelt override, and any that a recipe's checkpoint does not hold."""
    saved = vars(as_namespace(cfg.model)) if cfg.get("model") is not None else {}
    if "moe_freq" in saved:
        ours = {key: value for key, value in overrides.items() if "moe" in key.split("_")}
        _refuse_unknown(ours, {*OUR_KEYS, *saved, *vars(as_namespace(cfg.criterion))})
        store(cfg.model, saved | {key: overrides[key] for key in _model_keys() & set(overrides)})
    overwrite(cfg, overrides)


@cache
def _model_keys() -> set[str]:
    parser = ArgumentParser()
    TransformerModel.add_args(parser)
    return {*OUR_KEYS, *vars(parser.parse_args([])), "_name", "decoder_input_dim"}


def _refuse_unknown(keys: Iterable[str], known: set[str]) -> None:
    for key in keys:
        if key not in known:
            nearest = get_close_matches(key, known, n=1, cutoff=0)[0]
            raise SettingError(f"moe_transformer has no setting {key}; the nearest is {nearest}.")


def _refuse_unsupported(args: Namespace) -> None:
    for name in UNSUPPORTED:
        if getattr(args, name, None):
            raise SettingError(f"moe_transformer does not support {flag(name)}; drop that flag.")
    for side in SIDES:
        width, heads = (getattr(args, f"{side}_{key}") for key in ("embed_dim", "attention_heads"))
        if heads < 1 or width % heads:
            raise SettingError(
                f"--{side}-attention-heads {heads} does not divide --{side}-embed-dim {width}; "
                "change one of them."
            )
    shared = args.share_decoder_input_output_embed or args.share_all_embeddings
    if shared and args.decoder_output_dim != args.decoder_embed_dim:
        raise SettingError(
            "shared embeddings need --decoder-output-dim to equal --decoder-embed-dim; drop it."
        )
