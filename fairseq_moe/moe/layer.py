"""The MoE layer: a replacement for a transformer's feed-forward network."""

import torch
from torch import Tensor, nn

from fairseq_moe.kernels.precision import autocast
from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.dispatch import DISPATCHES
from fairseq_moe.moe.experts import Activation, Experts
from fairseq_moe.moe.router import Router
from fairseq_moe.moe.routing import Routing


class MoELayer(nn.Module):
    def __init__(
        self,
        model_dim: int,
        hidden_dim: int,
        config: MoEConfig | None = None,
        activation: Activation = torch.relu,
    ) -> None:
        super().__init__()
        self.config = config or MoEConfig()
        self.router = Router(model_dim, self.config)
        self.experts = Experts(self.config.expert_count, model_dim, hidden_dim, activation)

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Routing]:
        """(..., D) -> (..., D), and the routing of the real tokens in row-major order.

        `padding_mask` (...) is true at padding, where the output is zero.
        """
        real = None if padding_mask is None else ~padding_mask.bool()
        tokens = x.reshape(-1, x.size(-1)) if real is None else x[real]
        routing = self.router(tokens)
        output = DISPATCHES[self.config.dispatch](autocast(tokens), routing, self.experts)
        if real is not None:
            output = output.new_zeros(x.shape).index_put((real,), output)
        return output.view(x.shape), routing
