"""Each method's formula, against values worked out from its definition."""

import math
import random
from statistics import NormalDist, mean, pvariance

import pytest
import torch
from torch.testing import assert_close

from fairseq_moe import Hints, MoEConfig, MoELayer, balance_loss, z_loss
from tests.support.reference import reference_expert, reference_moe

PROBABILITIES = torch.tensor([[0.5, 0.3, 0.2], [0.7, 0.1, 0.2], [0.6, 0.3, 0.1], [0.1, 0.2, 0.7]])


def router(experts=3, **settings):
    """A router whose logits are its input."""
    result = MoELayer(experts, 1, MoEConfig(experts, **settings)).router
    result.weight.data = torch.eye(experts)
    return result


def test_cosine_logits_are_scaled_cosines_and_the_scale_stops_at_100():
    cosine, tokens = MoELayer(16, 1, MoEConfig(3, router="cosine")).router, torch.randn(5, 16)
    assert cosine.projection.shape == (4, 16)
    angles = torch.cosine_similarity((tokens @ cosine.projection.T)[:, None], cosine.weight, -1)
    assert_close(cosine(tokens).logits, 2 * angles)
    cosine.log_scale.data.fill_(9)
    assert_close(cosine(7 * tokens).logits, 100 * angles, atol=1e-4, rtol=1e-4)


def test_sigmoid_weights():
    logits = torch.tensor([[0.8, 0.2, 0.4]]).logit()
    routing = router(router="sigmoid")(logits)
    assert_close(routing.weights, torch.tensor([[2 / 3, 1 / 3]]))
    assert_close(routing.probabilities, torch.tensor([[4 / 7, 1 / 7, 2 / 7]]))
    assert router(router="sigmoid", top_k=1)(logits).weights.item() == pytest.approx(0.8)


def test_the_bias_changes_the_choice_but_not_the_weights():
    biased = router(bias_update_rate=0.06)
    biased.balance.update(torch.tensor([4, 7, 1]), torch.tensor([1, 1, 1]))
    assert_close(biased.balance.bias, torch.tensor([0, -0.06, 0.06]))
    routing = biased(PROBABILITIES[:1].log())
    assert routing.choices.tolist() == [[0, 2]]
    assert_close(routing.weights, torch.tensor([[5 / 7, 2 / 7]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_bias_stays_fp32_under_a_cast(dtype):
    biased, reloaded = router(bias_update_rate=1e-3), router(bias_update_rate=1e-3).to(dtype)
    biased.balance.bias.fill_(4.0001)
    biased.to(dtype).balance.update(torch.tensor([0, 5, 5]), torch.tensor([0, 5, 5]))
    reloaded.load_state_dict(biased.state_dict())
    assert reloaded.balance.bias.tolist() == pytest.approx([4.0011, 3.9991, 3.9991], abs=1e-6)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (4, 1), (4, 2), (5, 5), (8, 3)])
def test_hash_deals_distinct_experts_evenly_by_id_alone(experts, top_k):
    hashing = MoELayer(2, 1, MoEConfig(experts, top_k, router="hash")).router
    ids = torch.arange(experts * 12)
    routing = hashing(torch.randn(len(ids), 2), Hints(ids))
    assert routing.choices[:, 0].tolist() == [i % experts for i in ids.tolist()]
    assert all(len(set(row)) == top_k for row in routing.choices.tolist())
    assert routing.choices.flatten().bincount().tolist() == [12 * top_k] * experts
    assert_close(routing.weights, torch.full((len(ids), top_k), 1 / top_k))
    with pytest.raises(ValueError, match="ids"):
        hashing(torch.randn(3, 2))


def test_balanced_finds_the_best_even_assignment_in_training_only():
    balanced = router(2, router="balanced", top_k=1)
    probabilities = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.8, 0.2], [0.7, 0.3]])
    routing = balanced(probabilities.log())
    assert routing.choices.flatten().tolist() == [0, 1, 0, 1]
    assert routing.weights.flatten().tolist() == pytest.approx([0.9, 0.4, 0.8, 0.3])
    assert balance_loss(routing).item() == pytest.approx(2 * 3.0)  # The router itself prefers 0.
    assert not balanced.eval()(probabilities.log()).choices.any()
    skewed = torch.randn(4000, 8) + torch.arange(8)
    assert router(8, router="balanced", top_k=1)(skewed).choices.flatten().bincount().max() < 560


@pytest.mark.parametrize("dispatch", ["sorted", "einsum"])
def test_experts_choose_their_best_tokens_within_each_sentence(dispatch):
    layer = MoELayer(6, 5, MoEConfig(5, router="expert_choice", dispatch=dispatch))
    x, lengths = torch.randn(3, 11, 6), [11, 1, 7]
    output = layer(x, torch.arange(11) >= torch.tensor(lengths)[:, None])[0]
    for row, length in enumerate(lengths):
        p = (x[row, :length] @ layer.router.weight.T).softmax(1)
        picks = [p[:, e].topk(math.ceil(2 * length / 5)).indices.tolist() for e in range(5)]
        for t in range(length):
            takers = [e for e in range(5) if t in picks[e]]
            parts = (
                p[t, e] / p[t, takers].sum() * reference_expert(layer.experts, e, x[row, t])
                for e in takers
            )
            assert_close(output[row, t], sum(parts, torch.zeros(6)))


def test_load_importance_loss():
    noisy, logits = router(balance_loss="load_importance"), PROBABILITIES.log()
    torch.manual_seed(3)
    routing = noisy(logits)
    torch.manual_seed(3)
    thresholds = (logits + torch.randn(4, 3) / 3).topk(2).values[:, 1].tolist()
    load = [
        sum(1 - NormalDist(logits[t, e].item(), 1 / 3).cdf(thresholds[t]) for t in range(4))
        for e in range(3)
    ]
    variations = [pvariance(v) / mean(v) ** 2 for v in (load, PROBABILITIES.sum(0).tolist())]
    assert balance_loss(routing).item() == pytest.approx(4 * (1 + mean(variations)), rel=1e-5)


def test_update_scope_weighs_by_the_share_of_earlier_updates():
    delayed = router(balance_scope="update")
    assert balance_loss(delayed(PROBABILITIES.log())).item() == pytest.approx(4)
    delayed.balance.update(torch.tensor([0, 0, 0]), torch.tensor([1, 3, 0]))
    delayed.balance.update(torch.tensor([0, 0, 0]), torch.tensor([0, 0, 0]))  # A dropped layer.
    expected = 3 * (1.9 * 0.25 + 0.9 * 0.75)
    assert balance_loss(delayed(PROBABILITIES.log())).item() == pytest.approx(expected)


def test_a_full_expert_drops_the_last_tokens_or_the_least_confident():
    def assignments(**settings):
        return router(top_k=1, capacity_factor=1, **settings)(PROBABILITIES.log()).assignments

    assert assignments().flatten().tolist() == [0, 0, 3, 2]
    assert assignments(batch_prioritized_routing=True).flatten().tolist() == [3, 0, 0, 2]


def test_weights_are_normalised_after_dropping_or_before():
    def first_weights(**settings):
        return router(capacity_factor=0.3, **settings)(PROBABILITIES.log()).weights[[0, 3]]

    assert_close(first_weights(), torch.tensor([[5 / 8, 3 / 8], [1, 0]]))
    before = first_weights(normalize_gate_prob_before_dropping=True)
    assert_close(before, torch.tensor([[5 / 8, 3 / 8], [7 / 9, 0]]))


@pytest.mark.parametrize(
    ("policy", "shares"),
    [("all", [0, 1, 0, 0]), ("random", [0, 0.5, 0, 0.5]), ("sampling", [0, 0.625, 0.375, 0])],
)
def test_second_expert_policies(policy, shares):
    chooser, logits = (
        router(second_expert_policy=policy),
        torch.tensor([0.6, 0.25, 0.15]).log().repeat(20_000, 1),
    )
    assignments = chooser(logits).assignments
    assert not assignments[:, 0].any()
    assert (assignments[:, 1].bincount(minlength=4) / 20_000).tolist() == pytest.approx(
        shares, abs=0.015
    )
    assert (chooser.eval()(logits).assignments[:, 1] == 1).all()


def test_shared_experts_add_and_cmr_mixes():
    layer, tokens = (
        MoELayer(6, 5, MoEConfig(shared_experts=2, cmr=True), dense_dim=7),
        torch.randn(9, 6),
    )
    assert (layer.shared.fc1.weight.size(1), layer.cmr.dense.fc1.weight.size(1)) == (10, 7)
    shared, dense = (
        torch.stack([reference_expert(net, 0, t) for t in tokens])
        for net in (layer.shared, layer.cmr.dense)
    )
    gate = layer.cmr.gate(tokens).sigmoid()
    output, routing = layer(tokens)
    assert_close(output, gate * (reference_moe(layer, tokens) + shared) + (1 - gate) * dense)
    assert_close(routing.gate, gate[:, 0])


@pytest.mark.parametrize(
    ("name", "shares"), [("eom", [0.04, 0.16, 0.16, 0.64]), ("fom", [0.2, 0, 0, 0.8])]
)
def test_output_masking_zeroes_without_rescaling_and_scales_in_evaluation(name, shares):
    layer, token = MoELayer(6, 5, MoEConfig(**{name: 0.2})), torch.randn(1, 6)
    routing = layer.router(token)
    first, second = (
        weight * reference_expert(layer.experts, expert, token[0])
        for expert, weight in zip(routing.choices[0], routing.weights[0], strict=True)
    )
    outcomes = torch.stack([0 * first, first, second, first + second])
    matches = (layer(token.repeat(10_000, 1))[0][:, None] - outcomes).abs().amax(2) < 1e-6
    assert matches.any(1).all()
    assert matches.float().mean(0).tolist() == pytest.approx(shares, abs=0.015)
    assert_close(layer.eval()(token)[0][0], 0.8 * (first + second))


@pytest.mark.parametrize(
    "settings",
    [
        *({"router": name} for name in ("cosine", "sigmoid", "hash", "balanced", "expert_choice")),
        {"balance_loss": "load_importance"},
        {"second_expert_policy": "sampling"},
        {"balance_scope": "update", "bias_update_rate": 0.1, "route_by": "sentence"},
        {"capacity_factor": 1, "batch_prioritized_routing": True, "second_expert_policy": "random"},
    ],
    ids=str,
)
def test_routers_and_losses_move_to_another_device_after_a_first_forward(settings):
    chooser = MoELayer(8, 1, MoEConfig(**settings)).router
    inputs = torch.randn(6, 8), torch.arange(6), torch.arange(6) // 3, torch.randn(2, 8)
    for device in ("cpu", "meta"):
        tokens, *hints = (tensor.to(device) for tensor in inputs)
        routing = chooser.to(device)(tokens, Hints(*hints))
        results = [*vars(routing).values(), balance_loss(routing), z_loss(routing)]
        assert {result.device.type for result in results if result is not None} == {device}
    assert torch.equal(inputs[1], torch.arange(6))


@pytest.mark.parametrize("seed", range(12))
def test_two_level_routing_picks_groups_and_then_experts(seed):
    rng = random.Random(seed)
    groups, size = rng.randint(2, 4), rng.randint(1, 4)
    top_groups = rng.randint(1, groups)
    top_k = rng.randint(1, top_groups * size)
    settings = {"expert_groups": groups, "top_groups": top_groups, "bias_update_rate": 0.1}
    layer = MoELayer(8, 8, MoEConfig(groups * size, top_k, router="sigmoid", **settings))
    layer.router.balance.bias.normal_()
    routing = layer(torch.randn(30, 8))[1]
    for logits, choices in zip(routing.logits, routing.choices.tolist(), strict=True):
        worth = (logits.sigmoid() + layer.router.balance.bias).tolist()
        members = [range(start, start + size) for start in range(0, groups * size, size)]
        counted = math.ceil(top_k / top_groups)
        members.sort(key=lambda group: -sum(sorted(worth[e] for e in group)[-counted:]))
        allowed = [expert for group in members[:top_groups] for expert in group]
        assert choices == sorted(allowed, key=lambda expert: -worth[expert])[:top_k]


@pytest.mark.parametrize("settings", [{"router": "balanced"}, {"second_expert_policy": "sampling"}])
def test_no_way_of_choosing_leaves_the_group(settings):
    choices = MoELayer(8, 8, MoEConfig(9, expert_groups=3, **settings))(torch.randn(500, 8))[
        1
    ].choices
    assert torch.equal(choices[:, 0] // 3, choices[:, 1] // 3) and len(choices.unique()) == 9
