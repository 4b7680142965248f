"""torch's basic modules, on our kernels."""

from torch import Tensor, nn

from fairseq_moe.kernels.decoding_weights import DecodingWeights
from fairseq_moe.kernels.linear import linear
from fairseq_moe.kernels.summing import embedding, layer_norm


class Linear(nn.Linear):
    for_decoding: DecodingWeights | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.for_decoding is not None and self.for_decoding.suits(x):
            rows = x.flatten(0, -2)
            output = self.for_decoding(rows, self.weight, self.bias, [len(rows)])
            return output.unflatten(0, x.shape[:-1])
        return linear(x, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight, self.padding_idx)
