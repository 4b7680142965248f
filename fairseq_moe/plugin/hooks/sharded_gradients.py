"""Keeps sharded experts out of data parallelism, and in the one global gradient norm."""

from typing import Any

import torch
import torch.distributed as dist
from fairseq import models
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.trainer import Trainer
from torch import Tensor

from fairseq_moe.compat.patching import Function, around
from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.norm import total_norm
from fairseq_moe.plugin.model import is_ours


def groups_of(model: Any) -> Any:
    """The `ExpertGroups` of a model whose experts are sharded, or None."""
    return getattr(model, "expert_groups", None)


def _shard_gradients(parameters: Any) -> list[Tensor]:
    return [p.grad for p in parameters if hasattr(p, "expert") and p.grad is not None]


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
    if model.encoder.layerdrop or model.decoder.layerdrop:
        args.find_unused_parameters = True
    shards = [name for name, p in model.named_parameters() if hasattr(p, "expert")]
    model._ddp_params_and_buffers_to_ignore = shards
    wrapped = wrap(args, model, *rest)
    if isinstance(legacy := wrapped.module, LegacyDistributedDataParallel):
        # It sends its whole buffer, which it sizes for the shards too.
        shared = sum(p.numel() for p in model.parameters() if not hasattr(p, "expert"))
        legacy.buffer_size = min(legacy.buffer_size, shared)
    return wrapped


@around(Trainer, "clip_grad_norm")
def _clip_by_the_global_norm(clip: Function, trainer: Any, clip_norm: float) -> Tensor:
    model = trainer.get_model()
    if (groups := groups_of(model)) is None:
        return clip(trainer, clip_norm)

    # A shard's gradient is a sum over its group, where fairseq expects a mean over all ranks.
    gradients = _shard_gradients(model.parameters())
    for gradient in gradients:
        gradient.div_(dist.get_world_size())
        if groups.replicas.size() > 1:
            dist.all_reduce(gradient, group=groups.replicas)

    def squared_norm(local: list[Tensor]) -> Tensor:
        total = total_norm(local).to(trainer.device).square()
        dist.all_reduce(total, group=groups.shards)
        return total

    if trainer.cfg.common.amp and gradients:
        # torch's scaler looks at this rank's gradients alone, so show it the others' overflow.
        gradients[0].add_(torch.where(squared_norm(gradients).isfinite(), 0, torch.nan))

    def add_shards(norm: Tensor) -> Tensor:
        return (norm.square() + squared_norm(_shard_gradients(trainer.optimizer.params))).sqrt()

    return trainer.optimizer.clip_grad_norm(clip_norm, aggregate_norm_fn=add_shards)
