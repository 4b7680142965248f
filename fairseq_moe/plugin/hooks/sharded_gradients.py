"""Keeps sharded experts out of data parallelism, and in the one global gradient norm."""

from typing import Any

import torch
from fairseq import models
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.trainer import Trainer
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import SettingError
from fairseq_moe.parallel.gradients import average_over_ranks, shard_gradients, squared_norm
from fairseq_moe.parallel.shards import is_shard
from fairseq_moe.plugin.model import groups_of, is_ours


def check_sharding(cfg: Any) -> None:
    backend = cfg.distributed_training.ddp_backend
    others = {
        f"--ddp-backend {backend}": backend in ("fully_sharded", "slowmo"),
        "--zero-sharding os": cfg.distributed_training.zero_sharding != "none",
        "--use-bmuf": cfg.optimization.use_bmuf,
    }
    for name, used in others.items():
        if used:
            raise SettingError(
                f"{name} needs the same weights on every rank, which "
                "--moe-expert-parallel-size rules out; drop one."
            )


@around(models, "DistributedFairseqModel")
def _wrap_all_but_the_shards(wrap: Function, args: Any, model: Any, *rest: Any) -> Any:
    if not is_ours(model):
        return wrap(args, model, *rest)
    if any(stack.layerdrop for stack in model.stacks().values()):
        args.find_unused_parameters = True
    if groups_of(model):
        # torch's wrapper reduces during the backward pass, when the all-to-alls are in flight on
        # another group. NCCL can deadlock on that.
        args.ddp_backend = "legacy_ddp"
    wrapped = wrap(args, model, *rest)
    if isinstance(legacy := wrapped.module, LegacyDistributedDataParallel):
        # It sends its whole buffer, which it sizes for the shards too.
        shared = sum(p.numel() for p in model.parameters() if not is_shard(p))
        legacy.buffer_size = min(legacy.buffer_size, shared)
    return wrapped


@around(Trainer, "clip_grad_norm")
def _clip_by_the_global_norm(clip: Function, trainer: Any, clip_norm: float) -> Tensor:
    model = trainer.get_model()
    if (groups := groups_of(model)) is None:
        return clip(trainer, clip_norm)

    gradients = shard_gradients(model.parameters())
    average_over_ranks(gradients, groups)
    if trainer.cfg.common.amp and gradients:
        # torch's scaler looks at this rank's gradients alone, so show it the others' overflow.
        finite = squared_norm(gradients, groups, trainer.device).isfinite()
        gradients[0].add_(torch.where(finite, 0, torch.nan))

    def add_shards(norm: Tensor) -> Tensor:
        masters = shard_gradients(trainer.optimizer.params)
        return (norm.square() + squared_norm(masters, groups, trainer.device)).sqrt()

    return trainer.optimizer.clip_grad_norm(clip_norm, aggregate_norm_fn=add_shards)
