"""Experts that are spread over ranks, to which the rows travel."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.transfer import on_device
from fairseq_moe.moe.experts import Activation, Experts
from fairseq_moe.parallel.all_to_all import all_to_all
from fairseq_moe.parallel.mesh import ExpertGroups
from fairseq_moe.parallel.shards import mark_as_shard


class ShardedExperts(Experts):
    """Called like `Experts`, with sizes for all E, by every rank of the group at once."""

    is_local = False  # The exchange needs the sizes on the host.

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
            mark_as_shard(parameter)

    def forward(self, rows: Tensor, sizes: list[int]) -> Tensor:
        group = self.groups.shards
        outgoing = on_device(sizes, rows.device).view(group.size(), -1)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        outgoing, incoming = torch.stack((outgoing, incoming)).cpu()
        sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()

        # Rows arrive by rank and then by expert, and the experts want the reverse.
        expert_of_row = torch.repeat_interleave(incoming.flatten()) % incoming.size(1)
        order = on_device(expert_of_row.argsort(stable=True), rows.device)
        arrived = all_to_all(rows[: sum(sizes)], sent, received, group)
        outputs = super().forward(arrived.index_select(0, order), incoming.sum(0).tolist())
        returned = all_to_all(outputs.index_select(0, order.argsort()), received, sent, group)
        return F.pad(returned, (0, 0, 0, len(rows) - sum(sizes)))
