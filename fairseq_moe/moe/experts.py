"""The experts: feed-forward networks with stacked weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fairseq_moe.kernels.decoding_weights import DecodingWeights
from fairseq_moe.kernels.grouped_backends import choose_backend, group_ends
from fairseq_moe.kernels.grouped_linear import fused_linear, grouped_linear
from fairseq_moe.kernels.permute import Permutation

Activation = Callable[[Tensor], Tensor]


class Gated(nn.Module):
    """Makes a network gated (Shazeer, 2020): `fc1` gives a gate, then the values that it scales."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, values = x.chunk(2, -1)
        return self.activation(gate) * values


def fc1_width(hidden_dim: int, activation: Activation) -> int:
    return 2 * hidden_dim if isinstance(activation, Gated) else hidden_dim


class GroupedLinear(nn.Module):
    """E linear maps, each initialised like `nn.Linear`."""

    for_decoding: DecodingWeights | None = None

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
        if self.for_decoding is not None and self.for_decoding.suits(rows):
            return self.for_decoding(rows, self.weight, self.bias, sizes)
        return grouped_linear(rows, self.weight, self.bias, sizes)

    def extra_repr(self) -> str:
        return "experts={}, out_features={}, in_features={}".format(*self.weight.shape)


class Experts(nn.Module):
    kernel = "auto"
    is_local = True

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
        self.fc1 = GroupedLinear(count, model_dim, fc1_width(hidden_dim, activation), local)
        self.activation = activation
        self.fc2 = GroupedLinear(count, hidden_dim, model_dim, local)

    def is_fused(self, tokens: Tensor) -> bool:
        """Whether `fused` is best for these tokens, as the groups' sizes stay on the device."""
        return choose_backend(self.kernel, tokens, self.fc1.weight) != "loop"

    def forward(self, rows: Tensor, sizes: list[int]) -> Tensor:
        """(N, D) -> (N, D). Expert e takes the next `sizes[e]` rows; any left over give zeros."""
        if len(sizes) == 1 or choose_backend(self.kernel, rows, self.fc1.weight) == "loop":
            return self.fc2(self.activation(self.fc1(rows, sizes)), sizes)
        return self.fused(rows, group_ends(sizes, len(rows), rows.device))

    def fused(self, x: Tensor, ends: Tensor, permutation: Permutation | None = None) -> Tensor:
        """`forward` of `x`, or of `permutation.spread(x)`, up to the `ends`."""
        fc1, fc2 = self.fc1, self.fc2
        backend = choose_backend(self.kernel, x, fc1.weight)
        hidden = self.activation(fused_linear(backend, x, fc1.weight, fc1.bias, ends, permutation))
        return fused_linear(backend, hidden, fc2.weight, fc2.bias, ends)
