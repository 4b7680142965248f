"""Hooks into fairseq's trainer, which act for `moe_transformer` alone."""

from typing import Any

from fairseq.trainer import Trainer

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.memory import keep_freed_memory
from fairseq_moe.plugin import adam
from fairseq_moe.plugin.criterion import NAME, MoECriterion, MoECriterionConfig


@around(Trainer, "__init__")
def _check_before_training(
    init: Function,
    trainer: Any,
    cfg: Any,
    task: Any,
    model: Any,
    criterion: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """The trainer is the first to see model and criterion together, with or without hydra."""
    if getattr(model, "moe_layer_names", None):
        _check_criterion(model, criterion)
    elif isinstance(criterion, MoECriterion) and not hasattr(model, "moe_layer_names"):
        raise SettingError(f"this --arch has no experts for {NAME}; use --arch moe_transformer.")
    init(trainer, cfg, task, model, criterion, *args, **kwargs)


@around(Trainer, "_build_optimizer")
def _speed_up_updates(build: Function, trainer: Any) -> None:
    build(trainer)
    if hasattr(trainer.get_model(), "moe_layer_names"):
        adam.fuse(trainer.optimizer)
        if not trainer.cuda:
            keep_freed_memory()


def _check_criterion(model: Any, criterion: Any) -> None:
    balanced = model.plan.moe.balance_loss != "none"
    if not isinstance(criterion, MoECriterion):
        if balanced:
            raise SettingError(
                f"this --criterion would drop the balancing loss; use --criterion {NAME}, "
                "or --moe-balance-loss none to train without it."
            )
    elif not balanced and criterion.gate_loss_weight not in (
        0,
        MoECriterionConfig.moe_gate_loss_wt,
    ):
        raise SettingError(
            "--moe-gate-loss-wt does nothing with --moe-balance-loss none; drop one."
        )
