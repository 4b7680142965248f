"""`nn.Dropout` on our kernel."""

from torch import Tensor, nn

from fairseq_moe.kernels.dropout import dropout


class Dropout(nn.Module):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p
        self.acts_in_evaluation = False

    @property
    def rate(self) -> float:
        return self.p if self.training or self.acts_in_evaluation else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate)
