"""`--moe-router cosine`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.routers.base import Router, linear_weight, register_router

RANK = 64
LARGEST_SCALE = 100


@register_router("cosine")
class CosineRouter(Router):
    """Chi et al. (2022): angles in a low-rank space, with a learned temperature."""

    prunable = reads_one_token = True

    def __init__(self, model_dim: int, config: MoEConfig) -> None:
        super().__init__(model_dim, config)
        rank = min(RANK, max(2, model_dim // 4))
        self.projection = linear_weight(rank, model_dim)
        self.weight = linear_weight(config.expert_count, rank)
        self.log_scale = nn.Parameter(torch.full((1,), math.log(2)))

    def logits(self, tokens: Tensor) -> Tensor:
        directions = F.normalize(F.linear(tokens, self.projection.float()))
        scale = self.log_scale.float().clamp_max(math.log(LARGEST_SCALE)).exp()
        return F.linear(directions, scale * F.normalize(self.weight.float()))
