"""`nn.Linear` on our kernels."""

from torch import Tensor, nn

from fairseq_moe.kernels.decoding_weights import DecodingWeights
from fairseq_moe.kernels.linear import linear


class Linear(nn.Linear):
    for_decoding: DecodingWeights | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.for_decoding is not None and self.for_decoding.suits(x):
            rows = x.flatten(0, -2)
            output = self.for_decoding(rows, self.weight, self.bias, [len(rows)])
            return output.unflatten(0, x.shape[:-1])
        return linear(x, self.weight, self.bias)
