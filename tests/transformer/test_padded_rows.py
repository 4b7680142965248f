"""On an accelerator the criterion keeps the padding among the rows. Nothing may depend on that."""

import pytest
import torch
from torch.testing import assert_close

from fairseq_moe.kernels import hardware
from fairseq_moe.moe.routers.linear import SoftmaxRouter
from tests.support.commands import LM_ARCH
from tests.support.models import batch, build, loss_and_gradients


def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "pays_per_operation", lambda device: True)


@pytest.mark.parametrize(("left_source", "left_target"), [(True, False), (False, True)])
@pytest.mark.parametrize(
    "flags",
    [
        "--label-smoothing 0.1 --report-accuracy --moe-z-loss-wt 0.1",
        "--moe-dispatch einsum --encoder-learned-pos --decoder-learned-pos",
        "--moe-router sigmoid --moe-bias-update-rate 0.01 --moe-expert-groups 2",
        "--moe-router cosine --moe-top-k 4 --ignore-prefix-size 1",
        "--moe-top-k 1 --moe-balance-scope update --checkpoint-activations",
        "--moe-freq 0",
        LM_ARCH,
    ],
)
def test_the_loss_gradients_and_log_are_the_same(flags, left_source, left_target, monkeypatch):
    built, sample = build(flags), batch(left_source=left_source, left_target=left_target, width=11)
    expected = loss_and_gradients(built, sample)
    as_on_an_accelerator(monkeypatch)
    rows = []
    built.model.decoder.layers[0].register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    assert_close(loss_and_gradients(built, sample), expected, atol=1e-4, rtol=1e-4)
    assert rows[0] == sample["target"].numel()


def test_other_callers_get_records_of_real_tokens(monkeypatch):
    as_on_an_accelerator(monkeypatch)
    sample = batch()
    routing = build().model(**sample["net_input"])[1]["routings"]["decoder.layers.1"]
    assert len(routing.choices) == sample["ntokens"] < sample["target"].numel()


def test_a_subclass_of_a_router_is_not_shown_padding():
    class Competing(SoftmaxRouter):
        def preferences(self, scores):
            return scores - scores.mean(0)

    assert SoftmaxRouter.reads_one_token and not Competing.reads_one_token


def test_fp16_stays_finite_and_close(monkeypatch):
    built, sample = build("--label-smoothing 0.1"), batch(width=11)
    expected = loss_and_gradients(built, sample)[0]
    as_on_an_accelerator(monkeypatch)
    built.model.half()
    loss, gradients, _ = loss_and_gradients(built, sample)
    assert_close(loss, expected, atol=0, rtol=0.01)
    assert all(torch.isfinite(gradient).all() for gradient in gradients.values())
