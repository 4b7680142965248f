"""The choices of `--activation-fn`: what lies between a feed-forward network's two linear maps."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_moe.kernels.dropout import dropout
from fairseq_moe.moe import Gated
from fairseq_moe.transformer.dropout import Dropout


def _relu_squared(x: Tensor) -> Tensor:
    return x.relu().square()


PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,  # In place: nothing else reads the first linear map's output.
    "relu_squared": _relu_squared,
    "gelu": F.gelu,
    **dict.fromkeys(("gelu_accurate", "gelu_fast"), partial(F.gelu, approximate="tanh")),
    "swish": F.silu,
    "tanh": torch.tanh,
    "linear": torch.positive,
}
GATED: dict[str, Callable[[Tensor], Tensor]] = {"swiglu": F.silu, "geglu": F.gelu}
ACTIVATIONS = PLAIN | GATED


class Activation(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor], dropout_rate: float) -> None:
        super().__init__()
        self.function = function
        self.dropout = Dropout(dropout_rate)

    def forward(self, x: Tensor) -> Tensor:
        return dropout(self.function(x), self.dropout.rate)


def build_activation(name: str, dropout_rate: float) -> nn.Module:
    activation = Activation(ACTIVATIONS[name], dropout_rate)
    return Gated(activation) if name in GATED else activation
