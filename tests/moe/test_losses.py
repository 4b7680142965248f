import math
from dataclasses import replace

import pytest
import torch

from fairseq_moe import MoEConfig, MoELayer, balance_loss, z_loss


def route(logits, top_k=2):
    """The routing that these logits lead to."""
    expert_count = logits.size(1)
    layer = MoELayer(expert_count, 1, MoEConfig(expert_count, top_k))
    layer.router.weight.data = torch.eye(expert_count)
    return layer.router(logits)


def test_values_worked_out_by_hand():
    probabilities = torch.tensor([[0.5, 0.3, 0.2], [0.6, 0.1, 0.3], [0.1, 0.2, 0.7]])
    routing = route(probabilities.log() + torch.tensor([[0.0], [1.0], [-2.0]]))
    assert balance_loss(routing).item() == pytest.approx(3 * (1.2 * 2 / 3 + 1.2 * 1 / 3))
    assert z_loss(routing).item() == pytest.approx(0 + 1 + 4)
    assert routing.weights[0].tolist() == pytest.approx([0.625, 0.375])


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (2, 1), (4, 2), (8, 3), (64, 4)])
def test_even_routing_scores_one_a_token(experts, top_k):
    routing = route(3 * torch.eye(experts).repeat(5, 1), top_k)
    assert balance_loss(routing).item() / routing.token_count == pytest.approx(1)


def test_shifting_the_logits_changes_only_the_z_loss():
    logits = torch.randn(30, 4).log_softmax(1)
    plain, shifted = route(logits), route(logits + 10)
    torch.testing.assert_close(vars(replace(shifted, logits=logits)), vars(plain))
    assert math.isclose(z_loss(shifted).item(), 30 * 100, rel_tol=1e-5)
    assert z_loss(plain) < 1e-9
