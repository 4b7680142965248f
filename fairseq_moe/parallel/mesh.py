"""Which ranks hold which experts."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fairseq_moe.errors import SettingError


@dataclass(frozen=True)
class ExpertGroups:
    shards: Any
    """The neighbouring ranks that together hold one set of experts."""
    replicas: Any
    """The ranks that hold the same experts as this one."""
    device: str
    """Where a tensor must be to travel between them."""

    def __deepcopy__(self, memo: dict) -> "ExpertGroups":
        return self  # Process groups cannot be copied, and a copied model may share them.

    def local_experts(self, count: int) -> range:
        each = count // self.shards.size()
        return range(each * self.shards.rank(), each * (self.shards.rank() + 1))


@cache
def expert_groups(size: int) -> ExpertGroups:
    """Every rank must call this."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    if world % size:
        raise SettingError(
            f"--moe-expert-parallel-size {size} does not divide the world size, {world}; "
            "change it or --distributed-world-size."
        )
    device = "cuda" if "nccl" in dist.get_backend() else "cpu"
    mesh = init_device_mesh(device, (world // size, size), mesh_dim_names=("replicas", "shards"))
    return ExpertGroups(mesh.get_group("shards"), mesh.get_group("replicas"), device)
