"""Makes fairseq 0.12.2's mixed-precision flags work on a CPU or a GPU, and across a resume."""

import sys
from argparse import Namespace
from typing import Any

import torch
from fairseq import options
from fairseq.optim import AMPOptimizer, FP16Optimizer
from fairseq.trainer import Trainer

from fairseq_moe.compat.patching import Function, around, swapped
from fairseq_moe.errors import SettingError


@around(options, "parse_args_and_arch")
def _bf16_is_no_tpu_request(
    parse: Function, parser: Any, input_args: list[str] | None, *rest: Any
) -> Any:
    parsed = parse(parser, input_args, *rest)
    settings = parsed if isinstance(parsed, Namespace) else parsed[0]
    words = sys.argv if input_args is None else input_args
    if getattr(settings, "tpu", False) and "--tpu" not in words:
        settings.tpu = False
    return parsed


@around(Trainer, "__init__")
def _complete_precision_settings(init: Function, trainer: Any, cfg: Any, *rest: Any) -> None:
    if not isinstance(cfg, Namespace):
        # The command line implies these; fairseq-hydra-train would silently stay in fp32.
        cfg.common.fp16 |= cfg.common.memory_efficient_fp16
        cfg.common.bf16 |= cfg.common.memory_efficient_bf16
        if cfg.common.fp16 and cfg.common.bf16:  # It would train in fp16, with no loss scaling.
            raise SettingError("--fp16 contradicts --bf16; drop one.")
    init(trainer, cfg, *rest)
    if not trainer.cuda:
        # Flat master weights are looked up by CUDA device.
        trainer.cfg.common.fp16_no_flatten_grads = True


@around(Trainer, "train_step")
def _skip_overflow_without_cuda(step: Function, trainer: Any, *rest: Any) -> Any:
    """fairseq's handler for an fp16 overflow calls `.cuda()` on a zero."""
    if trainer.cuda or not trainer.cfg.common.fp16:
        return step(trainer, *rest)
    with swapped(torch.Tensor, "cuda", lambda tensor: tensor):
        return step(trainer, *rest)


@around(AMPOptimizer, "clip_grad_norm")
def _unscale_once(clip: Function, optimizer: Any, *rest: Any) -> Any:
    """fairseq unscales through one object and steps through another, so torch unscales twice."""
    unscale = optimizer.scaler.unscale_
    with swapped(optimizer.scaler, "unscale_", lambda _: unscale(optimizer.fp32_optimizer)):
        return clip(optimizer, *rest)


@around(FP16Optimizer, "state_dict")
def _save_master_weights(state_dict: Function, optimizer: Any) -> dict:
    """Without the fp32 weights, a resumed run restarts from their rounded copies."""
    return state_dict(optimizer) | {"master_weights": [p.detach() for p in optimizer.params]}


@around(FP16Optimizer, "load_state_dict")
def _load_master_weights(load: Function, optimizer: Any, state_dict: dict, *rest: Any) -> None:
    load(optimizer, state_dict, *rest)
    half = optimizer.fp16_params[0].dtype
    for master, saved in zip(optimizer.params, state_dict.get("master_weights", ()), strict=False):
        saved = saved.to(master.device)
        # Where someone has edited the checkpoint's model, the edit wins.
        master.data.copy_(torch.where(saved.to(half) == master, saved, master))
