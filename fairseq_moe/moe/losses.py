"""A layer's auxiliary losses. Each is a sum over real tokens, like the cross-entropy."""

from torch import Tensor

from fairseq_moe.moe.routing import Routing, count_by_expert


def balance_loss(routing: Routing) -> Tensor:
    """GShard's loss. It equals the number of tokens when the experts are evenly loaded."""
    first_choices = count_by_expert(routing.choices[:, 0], routing.expert_count)
    share = first_choices.float() / max(routing.token_count, 1)
    return routing.expert_count * (routing.probabilities.sum(0) * share).sum()


def z_loss(routing: Routing) -> Tensor:
    """ST-MoE's penalty on large router logits."""
    return routing.logits.logsumexp(-1).square().sum()
