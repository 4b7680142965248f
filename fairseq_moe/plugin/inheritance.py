"""Which model flags a run takes from the checkpoint that it starts from, and which it may change."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from fairseq.dataclass.utils import eval_str_list
from fairseq.models.transformer import base_architecture

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import SettingError, flag
from fairseq_moe.plugin.flags import FLAGS, frequency_key, origins_key
from fairseq_moe.plugin.fork_flags import FORK_FLAGS
from fairseq_moe.plugin.settings import OUR_KEYS, as_namespace, model_keys
from fairseq_moe.settings import SIDES

logger = logging.getLogger(__name__)

Flags = dict[str, Any]


def _of_each_side(*names: str) -> list[str]:
    return [f"{side}_{name}" for side in SIDES for name in names]


# Each run chooses these for itself.
OF_THE_RUN = {
    *(name for name, declared in FLAGS.items() if declared.metadata.get("scope") == "run"),
    *("checkpoint_activations", "offload_activations", "min_params_to_wrap", "export", "_name"),
    *_of_each_side("embed_path", "layers_to_keep"),
    *FORK_FLAGS,
}
# Trained weights mean the same under any value of these.
ADJUSTABLE = {
    *(name for name, declared in FLAGS.items() if declared.metadata.get("scope") == "adjustable"),
    *("dropout", "attention_dropout", "activation_dropout", "relu_dropout", "decoder_input_dim"),
    *("quant_noise_pq", "quant_noise_pq_block_size", "quant_noise_scalar"),
    *_of_each_side("layerdrop"),
}
LENGTH_LIMITS = {"encoder": "max_source_positions", "decoder": "max_target_positions"}


def saved_flags(settings: Any) -> Flags:
    """Those of a checkpoint's model that outlast a run."""
    args = Namespace(**vars(as_namespace(settings)))
    base_architecture(args)
    return {key: value for key, value in vars(args).items() if key in model_keys() - OF_THE_RUN}


def inherit(said: Flags, checkpoint: Checkpoint, path: Path) -> Flags:
    """The model flags of a run that starts from `checkpoint`."""
    saved = saved_flags(checkpoint.settings())
    said = _without_finished_pruning(said, saved)
    inherited = dict(saved)
    if "moe_freq" in said:  # It would lose to the checkpoint's value for a side.
        inherited |= dict.fromkeys(_of_each_side("moe_freq"))
    if said.get("moe_top1_expert"):
        inherited["moe_top_k"] = 1
    logger.info("model flags that were not given come from %s", path)
    require_same_meaning(inherited | said, saved, said, path)
    return inherited | said


def require_same_meaning(flags: Flags, saved: Flags, said: Flags, subject: object) -> None:
    """Refuse the flags under which the `saved` model's weights would mean something else."""
    now, before = Namespace(**{"moe_freq": 2} | flags), Namespace(**{"moe_freq": 0} | saved)
    for side in SIDES:
        name = frequency_key(now, side)
        new, old = getattr(now, name), getattr(before, frequency_key(before, side))
        if new != old:
            advice = "drop it" if old else "make it 0, or add experts with `fairseq-moe upcycle`"
            raise SettingError(
                f"{flag(name)} {new} does not fit {subject}, whose {side} has {old}; {advice}."
            )
    # On a dense model the MoE flags do nothing, which a user who says --moe-freq 0 knows.
    dense = not any(getattr(now, frequency_key(now, side)) for side in SIDES)
    idle = OUR_KEYS if dense and any(key.endswith("moe_freq") for key in said) else set()
    for name in sorted(model_keys() - OF_THE_RUN - idle):
        new, old = flags.get(name), saved.get(name)
        if (new or None) == (old or None) or name.endswith("moe_freq"):
            continue
        if _meaning(name, new, flags) != _meaning(name, old, saved):
            raise SettingError(
                f"{flag(name)} {new} does not fit {subject}, which has {old}; drop it."
            )
        logger.info("%s changes from %s to %s", flag(name), old, new)
    if saved.get("moe_bias_update_rate") and not flags.get("moe_bias_update_rate") and not idle:
        raise SettingError(
            f"--moe-bias-update-rate 0 would discard the bias that {subject} routes by; "
            "use a tiny rate, such as 1e-12."
        )


def _meaning(name: str, value: Any, flags: Flags) -> Any:
    """Equal for two values of a flag if trained weights mean the same under both."""
    for side, limit in LENGTH_LIMITS.items():
        if name == limit:
            return flags[f"{side}_learned_pos"] and (value or 1024)
    if name == "moe_expert_ffn_dim":
        return [value or flags[f"{side}_ffn_embed_dim"] for side in SIDES]
    if name == "share_decoder_input_output_embed":
        return bool(value or flags["share_all_embeddings"])
    if name == "moe_router" and value == "balanced":  # It differs in training alone.
        return "softmax"
    return None if name in ADJUSTABLE else value


def _without_finished_pruning(said: Flags, saved: Flags) -> Flags:
    """The command that pruned layers also resumes the pruned model."""
    asked = {s: keep for s in SIDES if (keep := said.get(f"{s}_layers_to_keep"))}
    finished = asked and all(
        saved.get(origins_key(side)) and len(eval_str_list(keep, int)) == saved[f"{side}_layers"]
        for side, keep in asked.items()
    )
    if not finished:
        return said
    layers = {name: saved[name] for name in _of_each_side("layers")}
    return said | layers | dict.fromkeys(_of_each_side("layers_to_keep"))
