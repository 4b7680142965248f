"""`--moe-router balanced`."""

from dataclasses import replace

from torch import Tensor

from fairseq_moe.moe.record import Hints, Routing, share_of
from fairseq_moe.moe.routers.base import register_router
from fairseq_moe.moe.routers.linear import SoftmaxRouter

SINKHORN_STEPS = 20


@register_router("balanced")
class BalancedRouter(SoftmaxRouter):
    """Clark et al. (2022): in training, Sinkhorn's scaling gives each expert an equal share."""

    refuses = ("bias_update_rate", "balance_loss", "balance_scope")
    evaluates_as = "softmax"

    def preferences(self, scores: Tensor) -> Tensor:
        if not (self.training and len(scores)):
            return scores
        plan = scores.clamp_min(1e-15)
        for _ in range(SINKHORN_STEPS):
            plan = plan / plan.sum(0)
            plan = plan / plan.sum(1, keepdim=True)
        return plan

    def forward(self, tokens: Tensor, hints: Hints | None = None) -> Routing:
        """The loss balances the router's own choices, since those are what evaluation uses."""
        routing = super().forward(tokens, hints)
        first_choices = self.within_best_groups(routing.logits.detach().softmax(1)).argmax(1)
        return replace(routing, share=share_of(first_choices, routing.expert_count, len(tokens)))
