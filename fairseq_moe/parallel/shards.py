"""Tells a sharded weight from the others, and moves between its shards and the whole."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fairseq_moe.parallel.mesh import ExpertGroups


def mark_as_shard(parameter: Any) -> None:
    parameter.expert = True  # The mark that fairseq's optimisers look for.


def is_shard(parameter: Tensor) -> bool:
    return hasattr(parameter, "expert")


def gather(shard: Tensor, groups: ExpertGroups) -> Tensor:
    """Rank 0 gets the whole, on the host. The other ranks of its group keep their shard."""
    if groups.shards.rank() > 0:
        dist.send(shard.contiguous(), 0)
        return shard
    whole = torch.empty(groups.shards.size(), *shard.shape, dtype=shard.dtype, device="cpu")
    whole[0], incoming = shard, shard.new_empty(shard.shape)
    for rank in range(1, len(whole)):  # One shard at a time, to spare the device's memory.
        dist.recv(incoming, rank)
        whole[rank] = incoming
    return whole.flatten(0, 1)


def own_shard(whole: Tensor, groups: ExpertGroups) -> Tensor:
    return whole.chunk(groups.shards.size())[groups.shards.rank()].clone()
