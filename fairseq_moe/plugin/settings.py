"""Turns the command line, a hydra recipe or a checkpoint's settings into one checked Namespace."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import cache
from typing import Any

from fairseq.dataclass.utils import eval_str_list
from fairseq.models.transformer import TransformerModel
from omegaconf import OmegaConf, open_dict

from fairseq_moe.errors import SettingError, flag
from fairseq_moe.plugin.flags import FLAGS, ExpertPlan, layer_origins, origins_key
from fairseq_moe.plugin.fork_flags import FORK_FLAGS, check_fork_flags
from fairseq_moe.settings import SIDES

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
    "merge_src_tgt_embed",
    "no_cross_attention",
    "quant_noise_pq",
    "quant_noise_scalar",
    "tie_adaptive_proj",
    "tie_adaptive_weights",
)
OUR_KEYS = {*FLAGS, *FORK_FLAGS, *map(origins_key, SIDES), "moe_no_sinusoids"}


def as_namespace(settings: Any) -> Namespace:
    """fairseq's architecture functions need one: in a DictConfig a missing key reads as None."""
    if isinstance(settings, Namespace):
        return settings
    values = (
        OmegaConf.to_container(settings, resolve=True)
        if OmegaConf.is_config(settings)
        else dict(settings)
    )
    for group in (*SIDES, "quant_noise"):
        values |= {
            f"{group}_{key}": value for key, value in (values.pop(group, None) or {}).items()
        }
    return Namespace(**{key: value for key, value in values.items() if value is not None})


def complete(settings: Any, fill_sizes: Callable[[Namespace], None]) -> None:
    """Fill in every default, in place, and refuse what cannot work. Safe to repeat."""
    args = as_namespace(settings)
    if args is not settings:  # No parser has seen a recipe's keys.
        refuse_unknown(vars(args), model_keys())
    if getattr(args, "moe_top1_expert", False):
        vars(args).setdefault("moe_top_k", 1)
    for name, declared in FLAGS.items():
        vars(args).setdefault(name, declared.default)
    fill_sizes(args)
    vars(args).setdefault("base_layers", 0)  # The trainer reads it when it saves.
    _refuse_unsupported(args)
    check_fork_flags(args)
    ExpertPlan.from_args(args)
    store(settings, vars(args))


def take_layers_to_keep(settings: Any) -> dict[str, list[int]]:
    """Rewrite the settings as those of the pruned model, and return the layers that it keeps."""
    args = as_namespace(settings)
    given = {side: getattr(args, f"{side}_layers_to_keep", None) for side in SIDES}
    if not any(given.values()):
        return {}
    keep = {}
    for side, wanted in given.items():
        origins = layer_origins(args, side)
        keep[side] = sorted(eval_str_list(wanted or range(len(origins)), int))
        if not set(keep[side]) <= set(range(len(origins))):
            raise SettingError(
                f"--{side}-layers-to-keep names a layer that does not exist; "
                f"use 0 to {len(origins) - 1}."
            )
        # Pruning renumbers the layers, and their old places decide which of them are MoE.
        kept = [origins[index] for index in keep[side]]
        store(
            settings,
            {origins_key(side): kept, f"{side}_layers": len(kept), f"{side}_layers_to_keep": None},
        )
    return keep


def store(settings: Any, values: dict[str, Any]) -> None:
    if isinstance(settings, Namespace):
        vars(settings).update(values)
        return
    with open_dict(settings):
        for group in (*SIDES, "quant_noise"):
            settings.pop(group, None)
        for key, value in values.items():
            settings[key] = value


@cache
def model_keys() -> set[str]:
    parser = ArgumentParser()
    TransformerModel.add_args(parser)
    return {*OUR_KEYS, *UNSUPPORTED, *vars(parser.parse_args([])), "_name", "decoder_input_dim"}


def refuse_unknown(keys: Iterable[str], known: set[str]) -> None:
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
