"""The experts: feed-forward networks with stacked weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fairseq_moe.kernels.frozen import Frozen
from fairseq_moe.kernels.linear import grouped_linear

Activation = Callable[[Tensor], Tensor]


class GroupedLinear(nn.Module):
    """E linear maps, each initialised like `nn.Linear`."""

    frozen: Frozen | None = None

    def __init__(self, expert_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(expert_count, out_features, in_features))
        self.bias = nn.Parameter(torch.empty(expert_count, out_features))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(in_features**-0.5), in_features**-0.5)

    def forward(self, rows: Tensor, sizes: list[int]) -> Tensor:
        if self.frozen is not None and self.frozen.suits(rows):
            return self.frozen(rows, self.weight, self.bias, sizes)
        return grouped_linear(rows, self.weight, self.bias, sizes)

    def extra_repr(self) -> str:
        return "experts={}, out_features={}, in_features={}".format(*self.weight.shape)


class Experts(nn.Module):
    def __init__(self, count: int, model_dim: int, hidden_dim: int, activation: Activation) -> None:
        super().__init__()
        self.fc1 = GroupedLinear(count, model_dim, hidden_dim)
        self.activation = activation
        self.fc2 = GroupedLinear(count, hidden_dim, model_dim)

    def forward(self, rows: Tensor, sizes: list[int]) -> Tensor:
        """(N, D) -> (N, D). Expert e takes the next `sizes[e]` rows; any left over give zeros."""
        return self.fc2(self.activation(self.fc1(rows, sizes)), sizes)
