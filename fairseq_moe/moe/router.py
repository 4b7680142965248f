"""Decides which experts each token visits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_moe.kernels.precision import no_autocast
from fairseq_moe.moe.capacity import drop_overflow
from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.routing import Routing


class Router(nn.Module):
    def __init__(self, model_dim: int, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.expert_count, model_dim))
        nn.init.uniform_(self.weight, -(model_dim**-0.5), model_dim**-0.5)

    def forward(self, tokens: Tensor) -> Routing:
        """(T, D) -> the decision for those tokens."""
        config = self.config
        with no_autocast(tokens.device):
            logits = F.linear(tokens.float(), self.weight.float())
        probabilities = logits.softmax(-1)
        weights, choices = probabilities.topk(config.top_k)
        assignments = choices
        if self.training and config.capacity_factor:
            assignments = drop_overflow(choices, config.expert_count, config.capacity_factor)
            weights = weights.masked_fill(assignments != choices, 0)
        # A lone weight stays as it is: renormalised it would be 1, and teach the router nothing.
        if config.top_k > 1:
            weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-12)
        return Routing(logits, probabilities, choices, assignments, weights)
