"""Which model flags a run takes from the checkpoint that it starts from, and which it may change."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import SettingError, flag
from fairseq_moe.flags.declared import FLAGS, Flags, of_scope
from fairseq_moe.flags.fork import FORK_FLAGS
from fairseq_moe.flags.placement import layer_numbers, moe_layers, placement_key
from fairseq_moe.flags.typed import LENGTH_LIMITS, max_length
from fairseq_moe.moe.config import ROUTERS
from fairseq_moe.plugin.config.containers import flat_flags
from fairseq_moe.plugin.config.families import OUR_KEYS, Family, family_of, with_its_own_defaults
from fairseq_moe.plugin.freezing import trained_parts
from fairseq_moe.settings import SIDES

logger = logging.getLogger(__name__)


def _of_each_side(*names: str) -> list[str]:
    return [f"{side}_{name}" for side in SIDES for name in names]


# Each run chooses these for itself.
OF_THE_RUN = {
    *of_scope("run"),
    *("checkpoint_activations", "offload_activations", "min_params_to_wrap", "export", "_name"),
    *_of_each_side("embed_path", "layers_to_keep"),
    *FORK_FLAGS,
}
# Trained weights mean the same under any value of these.
ADJUSTABLE = {
    *of_scope("adjustable"),
    *("dropout", "attention_dropout", "activation_dropout", "relu_dropout"),
    *("quant_noise_pq", "quant_noise_pq_block_size", "quant_noise_scalar"),
    *_of_each_side("layerdrop"),
}
PLACEMENT = {"moe_freq", *_of_each_side("moe_freq", "moe_layers")}


def saved_flags(settings: Any, family: Family) -> Flags:
    """Those of a checkpoint's model that outlast a run."""
    flags = family.with_stock_defaults(flat_flags(settings))
    if "moe_router" in flags:  # A flag that is newer than the checkpoint has its default.
        flags = {name: declared.default for name, declared in FLAGS.items()} | flags
    return {key: flags[key] for key in flags.keys() & family.keys - OF_THE_RUN}


def inherit(said: Flags, family: Family, checkpoint: Checkpoint, start: Any) -> Flags:
    """The model flags of a run that starts from `checkpoint`. `start` has fairseq's flags for that."""
    path = checkpoint.path
    if family is not family_of(checkpoint):
        raise SettingError(f"{path} needs --arch {family_of(checkpoint).name}, not {family.name}.")
    saved = saved_flags(Namespace(**with_its_own_defaults(checkpoint)), family)
    saved["moe_train_only"] = _trained_only(said, saved.get("moe_train_only"), path, start)
    logger.info("model flags that were not given come from %s", path)
    return change(saved, _without_finished_pruning(said, saved), family, path)


def _trained_only(said: Flags, saved: Any, path: Path | None, start: Any) -> Any:
    """A resumed run keeps its frozen weights, and a new one chooses its own."""
    is_new = start.finetune_from_model and Path(start.finetune_from_model) == path
    parts = said.get("moe_train_only", None if is_new else saved)
    if trained_parts(parts) != trained_parts(saved):
        if not (is_new or start.reset_optimizer):
            raise SettingError(
                f"--moe-train-only {parts} does not fit the optimiser of {path}; add --reset-optimizer."
            )
        logger.info("--moe-train-only changes from %s to %s", saved, parts)
    return parts


def change(saved: Flags, said: Flags, family: Family, subject: object) -> Flags:
    """`saved` after the `said` flags, unless its weights would then mean something else."""
    flags = dict(saved)
    for side in family.sides:  # A said flag must not lose to a more specific saved one.
        own = f"{side}_moe_freq", f"{side}_moe_layers"
        if said.keys() & {"moe_freq", *own}:
            flags |= dict.fromkeys(own)
    if said.get("moe_top1_expert"):
        flags["moe_top_k"] = 1
    flags = {"moe_freq": FLAGS["moe_freq"].default} | flags | said

    _require_same_meaning(family.keys - OUR_KEYS, flags, saved, subject)
    for side in family.sides:
        _require_same_placement(side, flags, saved, subject)
    # On a dense model the MoE flags do nothing, which a user who says --moe-freq 0 knows.
    if any(moe_layers(flags, side) for side in family.sides) or not said.keys() & PLACEMENT:
        _require_same_meaning(OUR_KEYS - PLACEMENT, flags, saved, subject)
        if saved.get("moe_bias_update_rate") and not flags["moe_bias_update_rate"]:
            raise SettingError(
                f"--moe-bias-update-rate 0 would discard the bias that {subject} routes by; "
                "use a tiny rate, such as 1e-12."
            )
    return flags


def _require_same_placement(side: str, flags: Flags, saved: Flags, subject: object) -> None:
    if moe_layers(flags, side) == (layers := moe_layers(saved, side)):
        return
    key = placement_key(flags, side)
    cause = (
        f"has experts in the layers {layers}; drop it"
        if layers
        else "is dense; give --moe-freq 0, or add experts with `fairseq-moe upcycle`"
    )
    raise SettingError(f"{flag(key)} {flags[key]} does not fit {subject}, whose {side} {cause}.")


def _require_same_meaning(names: set[str], flags: Flags, saved: Flags, subject: object) -> None:
    for name in sorted(names - OF_THE_RUN):
        new, old = flags.get(name), saved.get(name)
        if (new or None) == (old or None):
            continue
        if _meaning(name, flags) != _meaning(name, saved):
            raise SettingError(
                f"{flag(name)} {new} does not fit {subject}, which has {old}; drop it."
            )
        logger.info("%s changes from %s to %s", flag(name), old, new)


def _meaning(name: str, flags: Flags) -> Any:
    """Equal for two values of a flag if trained weights mean the same under both."""
    value, sides = flags.get(name), [side for side in SIDES if f"{side}_layers" in flags]
    if name in (*LENGTH_LIMITS.values(), "tokens_per_sample"):
        return [max_length(flags, side) for side in sides if flags[f"{side}_learned_pos"]]
    if name == "moe_expert_ffn_dim":
        return [value or flags[f"{side}_ffn_embed_dim"] for side in sides]
    if name == "share_decoder_input_output_embed":
        return bool(value or flags.get("share_all_embeddings"))
    if name == "moe_router" and value in ROUTERS:
        return ROUTERS[value].evaluates_as or value
    unread = name == "decoder_input_dim" and "encoder" in sides
    return None if unread or name in ADJUSTABLE else value


def _without_finished_pruning(said: Flags, saved: Flags) -> Flags:
    """The command that pruned layers also resumes the pruned model."""
    asked = {side: keep for side in SIDES if (keep := said.get(f"{side}_layers_to_keep"))}
    if not asked or any(
        len(layer_numbers(keep)) != saved[f"{s}_layers"] for s, keep in asked.items()
    ):
        return said
    layers = {*PLACEMENT, *_of_each_side("layers", "layers_to_keep")}
    return said | {name: saved.get(name) for name in layers & (said.keys() | saved.keys())}
