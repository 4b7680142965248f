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

    def __init__(self, count: int, in_features: int, out_features: int, local: range) -> None:
        """Of `count` maps, it holds those in `local`."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(len(local), out_features, in_features))
        self.bias = nn.Parameter(torch.empty(len(local), out_features))
        for parameter in self.parameters():
            # Draw the absent ones too, so that a seed gives the same expert on any layout.
            absent = torch.empty_like(parameter[0])
            for index in range(count):
                drawn = parameter.detach()[index - local.start] if index in local else absent
                drawn.uniform_(-(in_features**-0.5), in_features**-0.5)

    def forward(self, rows: Tensor, sizes: list[int]) -> Tensor:
        if self.frozen is not None and self.frozen.suits(rows):
            return self.frozen(rows, self.weight, self.bias, sizes)
        return grouped_linear(rows, self.weight, self.bias, sizes)

    def extra_repr(self) -> str:
        return "experts={}, out_features={}, in_features={}".format(*self.weight.shape)


class Experts(nn.Module):
    def __init__(
        self,
        count: int,
        model_dim: int,
        hidden_dim: int,
        activation: Activation,
        local: range | None = None,
    ) -> None:
        super().__init__()
        local = local or range(count)
        self.fc1 = GroupedLinear(count, model_dim, hidden_dim, local)
        self.activation = activation
        self.fc2 = GroupedLinear(count, hidden_dim, model_dim, local)

    def forward(self, rows: Tensor, sizes: list[int]) -> Tensor:
        """(N, D) -> (N, D). Expert e takes the next `sizes[e]` rows; any left over give zeros."""
        return self.fc2(self.activation(self.fc1(rows, sizes)), sizes)
