"""Balancing through fairseq's trainer."""

import re

import pytest
import torch
from fairseq import metrics
from fairseq.trainer import Trainer
from torch.testing import assert_close

from tests.support.commands import ROOT, generate, train
from tests.support.models import batch, build, config, loss_and_gradients, sentences

STATEFUL = "--moe-balance-scope update --moe-bias-update-rate 0.01"


@pytest.fixture(autouse=True)
def own_metrics():
    with metrics.aggregate(new_root=True):
        yield


def trainer_for(flags):
    flags += " --optimizer sgd --lr 0.1 --moe-gate-loss-wt 1"
    built = build(flags)
    return Trainer(config(flags), built.task, built.model, built.criterion)


def balance_state(trainer):
    return {k: v.clone() for k, v in trainer.model.state_dict().items() if ".balance." in k}


@pytest.mark.parametrize("scope", ["update", "batch"])
def test_only_update_scope_is_the_same_however_the_batch_is_split(scope):
    pairs, weights = sentences(12), []
    for pieces in ([pairs], [pairs[:1], pairs[1:4], pairs[4:]]):
        trainer = trainer_for(f"--moe-balance-scope {scope}")
        for _ in range(3):
            trainer.train_step(list(map(batch, pieces)))
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()))
    difference = (weights[0] - weights[1]).abs().max()
    assert difference < 1e-6 if scope == "update" else difference > 1e-3


def test_the_state_moves_once_an_update_by_the_load_of_all_its_micro_batches():
    trainer = trainer_for(f"{STATEFUL} --checkpoint-activations")
    pieces = [batch(sentences(seed=seed)) for seed in (0, 1)]
    name = "decoder.layers.1"
    choices = torch.cat(
        [trainer.model(**p["net_input"])[1]["routings"][name].choices for p in pieces]
    )
    trainer.train_step(pieces)
    state, load = balance_state(trainer), choices.flatten().bincount().float()
    assert_close(state[f"{name}.moe_layer.router.balance.bias"], 0.01 * (load.mean() - load).sign())
    assert_close(
        state[f"{name}.moe_layer.router.balance.share"],
        choices[:, 0].bincount(minlength=4) / len(choices),
    )


def test_validation_overflows_and_dummy_batches_leave_the_state_alone():
    trainer = trainer_for(f"{STATEFUL} --fp16 --fp16-init-scale {2**20}")
    before = balance_state(trainer)
    trainer.valid_step(batch())
    assert trainer.train_step([batch()]) is None
    assert_close(balance_state(trainer), before, atol=0, rtol=0)

    plain, padded = trainer_for(STATEFUL), trainer_for(STATEFUL)
    padded.reset_dummy_batch(batch(sentences(seed=5)))
    plain.train_step([batch()])
    padded.train_step([batch(), {}])
    assert_close(padded.model.state_dict(), plain.model.state_dict())


def test_the_state_survives_a_resume_in_half_precision(data, tmp_path):
    flags = f"{STATEFUL} --moe-router sigmoid --moe-gate-loss-wt 1 --bf16 --store-ema"
    flags += " --disable-validation"
    whole = train(data, tmp_path / "whole", f"{flags} --max-update 6")
    parts = [train(data, tmp_path / "parts", f"{flags} --max-update {stop}") for stop in (3, 6)]
    for key in ("loss", "moe_gate_loss", "moe_max_load"):
        assert parts[0].series(key) + parts[1].series(key) == whole.series(key)


def test_cmr_budget_loss():
    built, sample = (
        build("--moe-cmr --cmr-gate-loss-wt 2 --cmr-gate-loss-p 0.9 --moe-gate-loss-wt 0"),
        batch(),
    )
    routings = built.model(**sample["net_input"])[1]["routings"].values()
    gates = [gate for routing in routings for gate in routing.gate.tolist()]
    loss, _, log = loss_and_gradients(built, sample)
    expected = 2 * sample["ntokens"] * abs(sum(gates) / len(gates) - 0.9)
    assert (loss - log["loss"]).item() == pytest.approx(expected, rel=1e-4)


def test_the_flags_of_an_nllb_recipe_carry_over(data, tmp_path):
    flags = """--moe-freq 2 --moe-gating-use-fp32 --use-moe-pad-mask --moe-second-expert-policy all
        --moe-eval-capacity-token-fraction 1.0 --moe-normalize-expert-grad world_size --moe-eom 0.2
        --moe-gate-loss-wt 0.01 --moe-gate-loss-combine-method sum --moe-cmr --cmr-gate-drop 0.2
        --cmr-gate-loss-wt 0.1 --cmr-gate-loss-p 0.8 --fp16 --fp16-init-scale 1 --max-update 2"""
    assert train(data, tmp_path, flags).series("cmr_gate") == pytest.approx([0.5, 0.5], abs=0.2)


def test_the_custom_router_of_the_manual_trains_and_translates(data, tmp_path):
    code = re.search(
        r"```python\n(# my_routers.*?)```", (ROOT / "docs/routing.md").read_text(), re.S
    )[1]
    (tmp_path / "my_routers").mkdir()
    (tmp_path / "my_routers/__init__.py").write_text(code)
    user_dir = f"--user-dir {tmp_path}/my_routers"
    train(data, tmp_path, f"{user_dir} --moe-router mlp --max-update 2 --bf16")
    assert (
        len(
            generate(
                data, tmp_path / "checkpoint_last.pt", f"{user_dir} --max-len-b 3"
            ).translations
        )
        == 40
    )
