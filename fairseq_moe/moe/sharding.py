"""Expert parallelism: each rank of a group holds some experts, and rows travel to them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.moe.experts import Activation, Experts


@dataclass(frozen=True)
class ExpertGroups:
    shards: Any
    """The neighbouring ranks that together hold one set of experts."""
    replicas: Any
    """The ranks that hold the same experts as this one."""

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
    ranks = torch.arange(world, device="cpu").view(-1, size)
    shards, replicas = (
        dist.new_subgroups_by_enumeration(grid.tolist())[0] for grid in (ranks, ranks.T)
    )
    return ExpertGroups(shards, replicas)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        output = rows.new_empty(sum(received), rows.size(1))
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


class ShardedExperts(Experts):
    """Called like `Experts`, with sizes for all E, by every rank of the group at once."""

    def __init__(
        self,
        count: int,
        model_dim: int,
        hidden_dim: int,
        activation: Activation,
        groups: ExpertGroups,
    ) -> None:
        super().__init__(count, model_dim, hidden_dim, activation, groups.local_experts(count))
        self.groups = groups
        for parameter in self.parameters():
            parameter.expert = True  # type: ignore[attr-defined]  # fairseq's mark for a shard.

    def is_fused(self, tokens: Tensor) -> bool:
        return False  # The exchange needs the sizes on the host.

    def forward(self, rows: Tensor, sizes: Any, permutation: Any = None) -> Tensor:
        group = self.groups.shards
        outgoing = on_device(sizes, rows.device).view(group.size(), -1)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        outgoing, incoming = torch.stack((outgoing, incoming)).cpu()
        sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()

        # Rows arrive by rank and then by expert, and the experts want the reverse.
        expert_of_row = torch.repeat_interleave(incoming.flatten()) % incoming.size(1)
        order = on_device(expert_of_row.argsort(stable=True), rows.device)
        arrived = _AllToAll.apply(rows[: sum(sizes)], sent, received, group)
        outputs = super().forward(arrived.index_select(0, order), incoming.sum(0).tolist())
        returned = _AllToAll.apply(outputs.index_select(0, order.argsort()), received, sent, group)
        return F.pad(returned, (0, 0, 0, len(rows) - sum(sizes)))
