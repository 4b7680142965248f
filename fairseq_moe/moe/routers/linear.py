"""`--moe-router softmax` and `sigmoid`: a linear map scores the experts."""

import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.fusing import twins
from fairseq_moe.moe.config import MoEConfig
from fairseq_moe.moe.record import Hints, Routing
from fairseq_moe.moe.routers.base import Router, linear_weight, register_router


@register_router("softmax")
class SoftmaxRouter(Router):
    """Shazeer et al. (2017), Lepikhin et al. (2020)."""

    prunable = reads_one_token = True

    def __init__(self, model_dim: int, config: MoEConfig) -> None:
        super().__init__(model_dim, config)
        self.weight = linear_weight(config.expert_count, model_dim)

    def logits(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight.float())

    def forward(self, tokens: Tensor, hints: Hints | None = None) -> Routing:
        if (
            (fused := twins()) is None
            or len(self.weight) > fused.MOST_EXPERTS
            or not self._is_plain()
        ):
            return super().forward(tokens, hints)
        logits, scores, choices, weights = fused.route(tokens, self.weight, self.config.top_k)
        padding = None if hints is None else hints.padding  # The twin of dispatch skips it.
        return Routing(logits, scores, choices, choices, weights, padding=padding)

    def _is_plain(self) -> bool:
        """Whether, in evaluation, it takes the K largest of each token's softmax."""
        config = self.config
        free = self.balance.bias is None and config.expert_groups == config.top_groups
        return type(self) is SoftmaxRouter and config.route_by == "token" and free


@register_router("sigmoid")
class SigmoidRouter(SoftmaxRouter):
    """DeepSeek-V3: each expert is scored on its own."""

    reads_one_token = True
    scores_sum_to_one = False

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()
