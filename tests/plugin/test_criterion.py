import math

import pytest
import torch
import torch.nn.functional as F
from fairseq import metrics
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from torch.testing import assert_close

from fairseq_moe.kernels import hardware
from tests.support.commands import LM_ARCH
from tests.support.models import PAD, batch, build, loss_and_gradients, sentences


def logged(built, *logs):
    with metrics.aggregate(new_root=True) as meters:
        built.criterion.reduce_metrics(logs)
    return meters.get_smoothed_values()


@pytest.mark.parametrize(
    "flags",
    ["", "--label-smoothing 0.1 --sentence-avg", "--label-smoothing 0.3 --ignore-prefix-size 1"],
)
def test_cross_entropy_is_exactly_that_of_fairseq(flags):
    flags += " --report-accuracy"
    ours = build(f"{flags} --moe-gate-loss-wt 0", words=3)
    stock = build(f"{flags} --criterion label_smoothed_cross_entropy", words=3)
    sample = batch()
    for tokens in (sample["target"], *list(sample["net_input"].values())[::2]):
        tokens.clamp_(max=6)
    actual, expected = loss_and_gradients(ours, sample), loss_and_gradients(stock, sample)
    assert_close(actual[:2], expected[:2], atol=1e-4, rtol=1e-4)
    for key, value in expected[2].items():
        assert float(actual[2][key]) == pytest.approx(float(value), rel=1e-5), key


@pytest.mark.parametrize(("method", "divisor"), [("average", 2), ("sum", 1)])
def test_auxiliary_losses_join_the_gradient_but_not_the_logged_loss(method, divisor):
    built = build(
        f"--moe-gate-loss-wt 0.5 --moe-z-loss-wt 0.2 --moe-gate-loss-combine-method {method}"
    )
    sample = batch()
    gate = z = entropy = tokens = 0
    for routing in built.model(**sample["net_input"])[1]["routings"].values():
        rows = routing.logits.softmax(1).tolist()
        firsts = [row.index(max(row)) for row in rows]
        gate += sum(4 * p * firsts.count(e) / len(rows) for row in rows for e, p in enumerate(row))
        z += sum(math.log(sum(map(math.exp, row))) ** 2 for row in routing.logits.tolist())
        entropy -= sum(p * math.log(p) for row in rows for p in row)
        tokens += len(rows)
    assert tokens == sample["ntokens"] + (sample["net_input"]["src_tokens"] != PAD).sum()

    loss, _, log = loss_and_gradients(built, sample)
    assert (loss - log["loss"]).item() == pytest.approx((0.5 * gate + 0.2 * z) / divisor, rel=1e-4)
    values = logged(built, log, log)
    actual = [values[key] for key in ("moe_gate_loss", "moe_z_loss", "moe_entropy", "moe_dropped")]
    assert actual == pytest.approx([gate / tokens, z / tokens, entropy / tokens, 0], abs=1e-3)


def test_layers_collapsed_on_different_experts_score_as_collapsed():
    built = build(
        "--moe-top1-expert --moe-capacity-factor 1 "
        "--encoder-normalize-before --decoder-normalize-before"
    )
    for expert, stack in enumerate((built.model.encoder, built.model.decoder)):
        stack.layers[1].final_layer_norm.bias.data.fill_(1)
        stack.layers[1].moe_layer.router.weight.data.zero_()[expert] = 1
    values = logged(built, loss_and_gradients(built, batch())[2])
    assert (values["moe_gate_loss"], values["moe_max_load"], values["moe_unused"]) == (4, 4, 6)
    assert values["moe_dropped"] == pytest.approx(0.75, abs=0.03)


def test_balance_loss_none_adds_nothing():
    loss, _, log = loss_and_gradients(build("--moe-balance-loss none"), batch())
    assert torch.equal(loss, log["loss"])


@pytest.mark.parametrize("keeps_padding", [False, True])
@pytest.mark.parametrize(
    "flags",
    ["--dropout 0.2", "--dropout 0.1 --moe-freq 0", "--moe-eom 0.3", f"{LM_ARCH} --dropout 0.2"],
)
def test_consistency_is_the_symmetric_kl_between_two_passes(flags, keeps_padding, monkeypatch):
    monkeypatch.setattr(hardware, "pays_per_operation", lambda device: keeps_padding)
    built = build(f"{flags} --label-smoothing 0.1 --moe-gate-loss-wt 0 --moe-consistency-wt 1.5")
    sample, model = batch(), built.model
    loss, gradients, log = loss_and_gradients(built, sample)

    model.zero_grad()
    torch.manual_seed(0)
    twice = {name: value.repeat_interleave(2, 0) for name, value in built.inputs(sample).items()}
    logits = model(**twice, score=all_logits, allow_padding=True)[0]
    real = sample["target"] != PAD
    p, q = (each[real].log_softmax(1) for each in (logits[::2], logits[1::2]))
    entropy = sum(label_smoothed_nll_loss(x, sample["target"][real], 0.1)[0] for x in (p, q)) / 2
    kl = sum(F.kl_div(*pair, reduction="sum", log_target=True) for pair in ((p, q), (q, p))) / 2
    (entropy + 1.5 * kl).backward()

    assert kl > 1e-3 and loss.item() == pytest.approx((entropy + 1.5 * kl).item(), rel=1e-5)
    expected = {name: each.grad for name, each in model.named_parameters()}
    assert_close(gradients, expected, atol=1e-4, rtol=1e-4)
    assert (log["sample_size"], log["nsentences"]) == (real.sum(), len(real))
    values, nats = logged(built, log, log), (entropy / real.sum()).item()
    assert values["loss"] == pytest.approx(nats / math.log(2), abs=1e-3)
    assert values["moe_consistency"] == pytest.approx((kl / real.sum()).item(), abs=1e-3)


def all_logits(output, layer):
    return output.layout.unpack(layer(output.x))


def test_consistency_changes_neither_validation_nor_the_weight_of_the_other_losses():
    flags = "--moe-z-loss-wt 0.1 --report-accuracy --moe-consistency-wt"
    plain, built = build(f"{flags} 0"), build(f"{flags} 2")
    actual, expected = (loss_and_gradients(each, batch()) for each in (built, plain))
    assert_close(actual[:2], expected[:2], atol=1e-4, rtol=1e-4)
    assert all(actual[2][key] == expected[2][key] for key in ("total", "n_correct", "ntokens"))
    built.model.eval()
    assert "moe_consistency" not in loss_and_gradients(built, batch())[2]


def test_a_capacity_drops_as_many_tokens_in_both_passes():
    built = build("--moe-top1-expert --moe-capacity-factor 0.8 --moe-consistency-wt 1")
    seen = []
    built.model.decoder.layers[1].moe_layer.register_forward_hook(
        lambda _, __, named, result: seen.extend((named["hints"].sentences, result[1])),
        with_kwargs=True,
    )
    loss_and_gradients(built, batch(sentences(100)))
    copy, dropped = seen[0] % 2 == 1, (seen[1].assignments != seen[1].choices).float()
    assert dropped[copy].mean() > 0.15
    assert dropped[copy].mean().item() == pytest.approx(dropped[~copy].mean().item(), abs=0.02)
