"""Standard modules on our kernels."""

from fairseq import utils
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from fairseq_moe.kernels.dropout import dropout
from fairseq_moe.kernels.frozen import Frozen
from fairseq_moe.kernels.linear import linear


class Linear(nn.Linear):
    frozen: Frozen | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.frozen is not None and self.frozen.suits(x):
            rows = x.flatten(0, -2)
            return self.frozen(rows, self.weight, self.bias, [len(rows)]).unflatten(0, x.shape[:-1])
        return linear(x, self.weight, self.bias)


class Dropout(FairseqDropout):
    """Answers to `--retain-dropout`, under the module names of fairseq's transformer."""

    @property
    def rate(self) -> float:
        return self.p if self.training or self.apply_during_inference else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate)


class Activation(nn.Module):
    """What lies between the two linear maps of a feed-forward network."""

    def __init__(self, name: str, dropout: Dropout) -> None:
        super().__init__()
        self.function = utils.get_activation_fn(name)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        return dropout(self.function(x), self.dropout.rate)
