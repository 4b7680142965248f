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
    group, own = groups.shards, shard.to(groups.device).contiguous()
    incoming, first = torch.empty_like(own), group.rank() == 0
    whole = torch.empty(group.size() * first, *own.shape, dtype=own.dtype, device="cpu")
    # One shard at a time, to spare the device's memory. For `send`, NCCL would build a
    # communicator for each pair of ranks.
    for rank in range(group.size()):
        travelling = own if rank == group.rank() else incoming
        dist.broadcast(travelling, dist.get_global_rank(group, rank), group)
        if first:
            whole[rank] = travelling
    return whole.flatten(0, 1) if first else shard


def own_shard(whole: Tensor, groups: ExpertGroups) -> Tensor:
    return whole.chunk(groups.shards.size())[groups.shards.rank()].clone()
