"""One ordinary checkpoint for any world size: shards are gathered to save and sliced to load."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.trainer import Trainer
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.compat.safe_loading import editing
from fairseq_moe.parallel.shards import gather, is_shard, own_shard
from fairseq_moe.plugin.model import groups_of

logger = logging.getLogger(__name__)


def _convert_experts(
    state: dict[str, Any], model: Any, convert: Callable[[Tensor], Tensor]
) -> None:
    """Replace each tensor of a checkpoint that belongs to a sharded weight, in a fixed order."""
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    sharded = [name for name, weight in model.named_parameters() if is_shard(weight)]
    extra, optimizer = state["extra_state"], state.get("last_optimizer_state", {})
    if "ema_fp32_params" in extra:
        extra["ema_fp32_params"] = dict(extra["ema_fp32_params"])  # The EMA's own dictionary.
    for name in sharded:
        for weights in (state["model"], extra.get("ema", {}), extra.get("ema_fp32_params", {})):
            if name in weights:
                weights[name] = convert(weights[name])
        if name not in trained:
            continue
        if (index := trained.index(name)) in optimizer.get("state", {}):
            optimizer["state"][index] = {
                key: convert(value) if torch.is_tensor(value) and value.dim() else value
                for key, value in optimizer["state"][index].items()
            }
        if index < len(masters := optimizer.get("master_weights", ())):
            masters[index] = convert(masters[index])


@around(checkpoint_utils, "save_checkpoint")
def _gather_and_save(save: Function, cfg: Any, trainer: Any, *rest: Any) -> Any:
    """The last step of a save that every rank reaches."""
    groups = groups_of(trainer.get_model())
    if groups is None or cfg.no_save or groups.replicas.rank() > 0:
        return save(cfg, trainer, *rest)

    trainer.consolidate_optimizer()
    state = trainer.state_dict()
    _convert_experts(state, trainer.get_model(), partial(gather, groups=groups))
    trainer.gathered_state = state
    try:
        return save(cfg, trainer, *rest)
    finally:
        del trainer.gathered_state


@around(Trainer, "state_dict")
def _save_what_was_gathered(state_dict: Function, trainer: Any) -> dict[str, Any]:
    return getattr(trainer, "gathered_state", None) or state_dict(trainer)


@around(Trainer, "save_checkpoint")
def _skip_the_crash_dump(save: Function, trainer: Any, filename: str, extra_state: dict) -> Any:
    if groups_of(trainer.get_model()) and filename.endswith("crash.pt"):
        logger.warning("not writing crash.pt: the other ranks' experts cannot be gathered now")
        return None
    return save(trainer, filename, extra_state)


@around(Trainer, "load_checkpoint")
def _slice_and_load(load: Function, trainer: Any, *rest: Any) -> Any:
    model = trainer.get_model()
    if (groups := groups_of(model)) is None:
        return load(trainer, *rest)

    def keep_own_shards(state: dict[str, Any]) -> None:
        model.upgrade_state_dict(state["model"])
        _convert_experts(state, model, partial(own_shard, groups=groups))

    with editing(keep_own_shards, mapped=True):  # The other shards are never paged in.
        return load(trainer, *rest)
