from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from fairseq import metrics
from fairseq.optim import FP16Optimizer
from fairseq.trainer import Trainer
from torch.testing import assert_close

from fairseq_moe.compat.patching import REGISTRY
from fairseq_moe.plugin.hooks import adam
from fairseq_moe.plugin.hooks.adam import FairseqAdam
from tests.support.commands import MOE, STOCK
from tests.support.faults import amp_on_the_cpu
from tests.support.models import batch, build, config, sentences

ADAM = """--optimizer adam --lr 0.002 --adam-eps 1e-3 --weight-decay 0.1 --fp16-init-scale 4
    --amp-init-scale 4 --fp16-no-flatten-grads"""


@pytest.fixture(autouse=True)
def real_amp(monkeypatch):
    amp_on_the_cpu(monkeypatch.setattr)


def after_updates(flags, context=nullcontext):
    """The innermost optimiser, the weights, and each update's gradient norm."""
    built, cfg = build(flags), config(flags)
    with context(), metrics.aggregate(new_root=True):
        trainer = Trainer(cfg, built.task, built.model, built.criterion)
        norms = [
            trainer.train_step([batch(sentences(seed=seed))])
            and metrics.get_meter("train", "gnorm").val
            for seed in range(5)
        ]
    outer = trainer.optimizer
    inner = getattr(outer, "fp32_optimizer", getattr(outer, "wrapped_optimizer", outer))
    return inner, built.model.state_dict(), torch.stack(norms)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("", 1e-5),
        ("--clip-norm 0.5 --encoder-layerdrop 0.5", 1e-5),
        ("--clip-norm 0.5 --amp", 4e-3),
        ("--clip-norm 0.5 --fp16", 4e-3),
        ("--clip-norm 0.5 --memory-efficient-fp16", 4e-3),
        ("--clip-norm 0.5 --memory-efficient-bf16", 1e-2),
    ],
)
def test_fused_adam_has_the_arithmetic_and_state_of_fairseq(flags, tolerance, monkeypatch):
    kernel = Mock(wraps=adam.adamw)
    monkeypatch.setattr(adam, "adamw", kernel)
    monkeypatch.setattr(adam, "BUCKET", 5000)
    fused, *actual = after_updates(f"{ADAM} {flags}")
    assert type(fused) is FairseqAdam and kernel.called
    context = nullcontext if "--amp" in flags else REGISTRY.undone  # Unpatched, it unscales twice.
    stock, *expected = after_updates(f"{ADAM} {flags} --use-old-adam", context)
    assert type(stock) is FairseqAdam.__base__
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert_close(fused.state_dict(), stock.state_dict(), atol=tolerance, rtol=tolerance)


def test_amp_computes_in_half_precision():
    exact, rounded = (after_updates(f"{ADAM} {flags}")[2] for flags in ("", "--amp"))
    assert 1e-5 < (rounded - exact).abs().max() < 0.05


def test_only_this_model_gets_the_fused_adam():
    for model, fused in ((MOE, True), (STOCK, False)):
        built = build(ADAM, model)
        trainer = Trainer(config(ADAM, model), built.task, built.model, built.criterion)
        assert (type(trainer.optimizer) is FairseqAdam) == fused


def test_an_overflow_under_amp_does_not_reach_the_retry():
    flags = f"{ADAM} --amp --clip-norm 0.5"
    built = build(flags)
    trainer = Trainer(config(flags), built.task, built.model, built.criterion)
    trainer.optimizer._grad_scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    with metrics.aggregate(new_root=True):
        assert trainer.train_step([batch()]) is None
        trainer.optimizer._grad_scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        trainer.train_step([batch()])
    assert all(parameter.isfinite().all() for parameter in built.model.parameters())
    assert all(state["exp_avg"].any() for state in trainer.optimizer.optimizer.state.values())


def test_the_loss_scale_of_amp_does_not_change_an_update():
    def after_update(scale):
        flags = f"--optimizer sgd --lr 0.1 --amp --amp-init-scale {scale}"
        built = build(flags)
        trainer = Trainer(config(flags), built.task, built.model, built.criterion)
        with metrics.aggregate(new_root=True):
            trainer.train_step([batch()])
        return built.model.state_dict()

    assert_close(after_update(128), after_update(4))


@pytest.mark.parametrize("flat", [True, False])
def test_master_weights_follow_fairseq_when_a_weight_idles(flat, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)  # It names the flat masters.

    def weights_after_updates(flags):
        cfg = config(f"{ADAM} --fp16 {flags}")
        cfg.common.fp16_no_flatten_grads = not flat
        torch.manual_seed(0)
        weights = [torch.randn(shape).half().requires_grad_() for shape in ((3, 4), (5,), (2, 2))]
        optimizer = FP16Optimizer.build_optimizer(cfg, weights)
        for used in (weights, weights[1:], [], weights[:2]):
            optimizer.zero_grad()
            if used:
                optimizer.backward(sum(weight.float().square().sum() for weight in used))
            optimizer.clip_grad_norm(0.5)
            optimizer.step()
        return weights, list(optimizer.params)

    with REGISTRY.undone():
        expected = weights_after_updates("--use-old-adam")
    assert_close(weights_after_updates(""), expected)
