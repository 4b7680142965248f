"""Which experts `prune` keeps."""

from itertools import combinations

import pytest
import torch

from fairseq_moe import MoEConfig, MoELayer
from fairseq_moe.checkpoints.edits import keep_experts
from fairseq_moe.checkpoints.selection import TokenSample


def test_pruning_drops_a_busy_duplicate_before_a_rare_specialist():
    layer, sample = MoELayer(8, 8, MoEConfig(3, top_k=1, router="sigmoid")), TokenSample()
    for parameter in layer.experts.parameters():
        parameter.data[1] = parameter.data[0]
    for best, count in ((0, 3000), (1, 2000), (2, 100)):
        logits = torch.tensor([0.0, 0, -9] if best < 2 else [0.0, 0, 9]) + 0.01 * torch.eye(3)[best]
        sample.add(torch.randn(count, 8), logits.repeat(count, 1), torch.arange(count))
    assert sample.best_experts(layer, 2).tolist() == [0, 2]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("router", ["softmax", "sigmoid", "cosine", "expert_choice"])
@torch.no_grad()
def test_prune_drops_the_expert_that_the_real_pruned_layer_misses_least(
    tmp_path, router, top_k, seed
):
    torch.manual_seed(seed)
    layer, x = MoELayer(8, 8, MoEConfig(6, top_k, router=router)).eval(), torch.randn(12, 9, 8)
    whole, routing = layer(x)

    def error(kept):
        weights = {f"0.moe_layer.{key}": value for key, value in layer.state_dict().items()}
        keep_experts(weights, "0", torch.tensor(kept), tmp_path)
        pruned = MoELayer(8, 8, MoEConfig(5, top_k, router=router)).eval()
        pruned.load_state_dict({k.removeprefix("0.moe_layer."): v for k, v in weights.items()})
        return (pruned(x)[0] - whole).norm()

    sample = TokenSample()
    sample.add(x.flatten(0, 1), routing.logits, torch.arange(12).repeat_interleave(9))
    assert tuple(sample.best_experts(layer, 5).tolist()) == min(
        combinations(range(6), 5), key=error
    )


def test_each_group_loses_its_idle_expert():
    layer, x = MoELayer(8, 8, MoEConfig(9, expert_groups=3)).eval(), torch.randn(200, 8)
    logits = layer(x)[1].logits.detach()
    logits[:, [1, 3, 8]] = -9
    sample = TokenSample()
    sample.add(x, logits, torch.arange(200))
    assert sample.best_experts(layer, 6).tolist() == [0, 2, 4, 5, 6, 7]


@torch.no_grad()
def test_of_many_wide_experts_the_busy_ones_stay():
    layer, x = MoELayer(300, 8, MoEConfig(96)).eval(), torch.randn(600, 300)
    busy = torch.randperm(96)[:12].sort().values
    logits = layer(x)[1].logits
    logits[:, busy] += 3
    sample = TokenSample()
    sample.add(x, logits, torch.arange(600))
    assert torch.equal(sample.best_experts(layer, 12), busy)
