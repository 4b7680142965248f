"""Hooks into fairseq's trainer, which act for our models alone."""

import logging
from typing import Any

import numpy as np
from fairseq import utils
from fairseq.trainer import Trainer

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import SettingError, flag
from fairseq_moe.kernels.memory import keep_freed_memory
from fairseq_moe.plugin.criterion import NAME, MoECriterion, MoECriterionConfig
from fairseq_moe.plugin.freezing import trained_parts
from fairseq_moe.plugin.hooks.sharded_gradients import check_sharding
from fairseq_moe.plugin.model import groups_of, has_experts, is_ours
from fairseq_moe.plugin.statistics import FIRST_LOAD, LOAD
from fairseq_moe.transformer.dropout import Dropout

logger = logging.getLogger(__name__)


@around(Trainer, "__init__")
def _check_before_training(
    init: Function,
    trainer: Any,
    cfg: Any,
    task: Any,
    model: Any,
    criterion: Any,
    *rest: Any,
) -> None:
    """The trainer is the first to see model and criterion together, with or without hydra."""
    if has_experts(model):
        _check_criterion(model, criterion)
    elif isinstance(criterion, MoECriterion) and not is_ours(model):
        raise SettingError(f"this --arch has no experts for {NAME}; use --arch moe_transformer.")
    if is_ours(model):
        model.refuse_decoding_precision()
        if isinstance(criterion, MoECriterion) and criterion.settings.moe_consistency_wt:
            _require_noise(model)
        _score_text_and_not_pieces(task)
        if model.config.compile:
            _check_compiling(cfg, model)
        if parts := trained_parts(model.flags["moe_train_only"]):
            _check_freezing(cfg, model, parts)
    if cfg.checkpoint.best_checkpoint_metric.startswith("bleu") and is_ours(model):
        cfg.checkpoint.maximize_best_checkpoint_metric = True  # Nobody wants the worst.
    if groups_of(model):
        check_sharding(cfg)
    init(trainer, cfg, task, model, criterion, *rest)
    if is_ours(model):
        # One flat vector of optimiser state could not be resumed on another layout.
        trainer.cfg.common.fp16_no_flatten_grads = True
        logger.info(
            "parameters: {:,} in all, {:,} active for a token".format(*model.parameter_counts())
        )
        _check_validation_sets(trainer)


@around(Trainer, "_build_optimizer")
def _check_the_optimiser(build: Function, trainer: Any) -> None:
    build(trainer)
    if groups_of(trainer.get_model()) and not trainer.optimizer.supports_flat_params:
        raise SettingError(
            "this --optimizer mixes the experts' statistics, which --moe-expert-parallel-size "
            "keeps apart; use an element-wise one, such as adam."
        )
    if is_ours(trainer.get_model()) and not trainer.cuda:
        keep_freed_memory()


@around(Trainer, "_reduce_and_log_stats")
def _update_balance_state(
    reduce: Function,
    trainer: Any,
    logging_outputs: list[dict[str, Any]],
    sample_size: Any,
    grad_norm: Any,
) -> Any:
    """Only a successful update comes here with a norm, and its logs are summed over the ranks."""
    model = trainer.get_model()
    moves = has_experts(model) and model.config.moe.keeps_balance_state
    moves = moves and "routers" in (trained_parts(model.flags["moe_train_only"]) or {"routers"})
    if grad_norm is not None and moves:
        loads: list[Any] = [sum(log[key] for log in logging_outputs) for key in (LOAD, FIRST_LOAD)]
        for layer, load, first_load in zip(model.moe_layers().values(), *loads, strict=True):
            layer.router.balance.update(load, first_load)
    return reduce(trainer, logging_outputs, sample_size, grad_norm)


def _score_text_and_not_pieces(task: Any) -> None:
    """For the bilingual task's --eval-bleu. `DirectionScorer` does it for the multilingual one."""
    if getattr(task.cfg, "eval_bleu", False) and getattr(task, "moe_tokeniser", None):
        task.cfg.eval_bleu_remove_bpe = task.cfg.eval_bleu_remove_bpe or "sentencepiece"


def _check_validation_sets(trainer: Any) -> None:
    """fairseq would find a sentence that is too long after an epoch, before it has saved."""
    settings = trainer.cfg.dataset
    for subset in () if settings.disable_validation else settings.valid_subset.split(","):
        if subset not in trainer.task.datasets:
            continue
        data = trainer.task.dataset(subset)
        limits = utils.resolve_max_positions(
            trainer.task.max_positions(), trainer.get_model().max_positions()
        )
        kept, too_long = data.filter_indices_by_size(np.arange(len(data)), limits)
        if len(too_long) and not settings.skip_invalid_size_inputs_valid_test:
            raise SettingError(
                f"sentence {too_long[0] + 1} of the {subset} set has {data.num_tokens(too_long[0]):,} "
                "tokens; raise --max-source-positions and --max-target-positions, or add "
                "--skip-invalid-size-inputs-valid-test."
            )
        longest = max(map(data.num_tokens, kept), default=0)
        if longest > (settings.max_tokens_valid or longest):
            raise SettingError(
                f"a sentence of the {subset} set has {longest:,} tokens; raise --max-tokens-valid."
            )


def _check_criterion(model: Any, criterion: Any) -> None:
    moe = model.config.moe
    if not isinstance(criterion, MoECriterion):
        if moe.bias_update_rate:
            raise SettingError(
                f"--moe-bias-update-rate needs the experts' load; use --criterion {NAME}."
            )
        if moe.balance_loss != "none":
            raise SettingError(
                f"this --criterion would drop the balancing loss; use --criterion {NAME}, "
                "or --moe-balance-loss none to train without it."
            )
        return
    obstacles = [
        ("moe_gate_loss_wt", moe.balance_loss == "none", "with --moe-balance-loss none"),
        ("moe_gate_loss_wt", not moe.router_class.learns, f"with --moe-router {moe.router}"),
        ("moe_z_loss_wt", not moe.router_class.learns, f"with --moe-router {moe.router}"),
        ("cmr_gate_loss_wt", not moe.cmr, "without --moe-cmr"),
        ("cmr_gate_loss_wt", moe.balance_scope == "update", "with --moe-balance-scope update"),
        ("cmr_gate_loss_p", not criterion.settings.cmr_gate_loss_wt, "without --cmr-gate-loss-wt"),
    ]
    for name, blocked, reason in obstacles:
        if blocked and getattr(criterion.settings, name) not in (
            0,
            getattr(MoECriterionConfig, name),
        ):
            raise SettingError(f"{flag(name)} does not work {reason}; drop it.")


def _require_noise(model: Any) -> None:
    drops = any(module.p for module in model.modules() if isinstance(module, Dropout))
    if not (drops or (has_experts(model) and model.config.moe.is_noisy)):
        raise SettingError(
            "--moe-consistency-wt compares two passes, which are equal without noise; "
            "add --dropout 0.1, or drop it."
        )


def _check_compiling(cfg: Any, model: Any) -> None:
    """Decoding can compile with these."""
    moe, backend = model.config.moe, cfg.distributed_training.ddp_backend
    for name, is_used in (
        (f"--ddp-backend {backend}", backend == "fully_sharded"),
        (f"--moe-router {moe.router}", moe.router_class.reads_whole_sentence),
    ):
        if is_used:
            raise SettingError(f"--moe-compile does not work with {name}; drop one.")


def _check_freezing(cfg: Any, model: Any, parts: set[str]) -> None:
    if cfg.distributed_training.ddp_backend == "fully_sharded":
        raise SettingError("--moe-train-only does not work with fully_sharded; drop one.")
    stacks = model.config.stacks.values()
    if "embeddings" not in parts and all(each.layerdrop for each in stacks if each.moe_layers):
        raise SettingError(
            "LayerDrop may drop all that --moe-train-only trains; give --decoder-layerdrop 0."
        )
