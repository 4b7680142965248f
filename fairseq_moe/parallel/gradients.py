"""The gradients of sharded experts."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from fairseq_moe.kernels.gradient_norm import total_norm
from fairseq_moe.parallel.mesh import ExpertGroups
from fairseq_moe.parallel.shards import is_shard


def shard_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in parameters if is_shard(p) and p.grad is not None]


def average_over_ranks(gradients: list[Tensor], groups: ExpertGroups) -> None:
    """A shard's gradient is a sum over its group. Other weights have a mean over all ranks."""
    for gradient in gradients:
        gradient.div_(dist.get_world_size())
        if groups.replicas.size() > 1:
            dist.all_reduce(gradient, group=groups.replicas)


def squared_norm(gradients: list[Tensor], groups: ExpertGroups, device: torch.device) -> Tensor:
    """Over all shards."""
    total = total_norm(gradients).to(device).square()
    dist.all_reduce(total, group=groups.shards)
    return total
