import pytest
import torch
from fairseq import metrics
from fairseq.trainer import Trainer
from torch.testing import assert_close

from fairseq_moe.plugin.adam import FairseqAdam
from tests.support.commands import MOE, STOCK
from tests.support.models import batch, build, config, sentences

ADAM = "--optimizer adam --lr 0.002 --adam-eps 1e-3 --weight-decay 0.1 --fp16-init-scale 4"


def after_updates(flags):
    built = build(flags)
    trainer = Trainer(config(flags), built.task, built.model, built.criterion)
    with metrics.aggregate(new_root=True):
        norms = [
            trainer.train_step([batch(sentences(seed=seed))])
            and metrics.get_meter("train", "gnorm").val
            for seed in range(5)
        ]
    return trainer.optimizer, built.model.state_dict(), torch.stack(norms)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("", 1e-5),
        ("--clip-norm 0.5 --encoder-layerdrop 0.5", 1e-5),
        ("--clip-norm 0.5 --amp", 1e-5),
        ("--clip-norm 0.5 --fp16", 4e-3),
        ("--clip-norm 0.5 --memory-efficient-bf16", 1e-2),
    ],
)
def test_fused_adam_has_the_arithmetic_and_state_of_fairseq(flags, tolerance):
    fused, *actual = after_updates(f"{ADAM} {flags}")
    stock, *expected = after_updates(f"{ADAM} {flags} --use-old-adam")
    assert type(stock) is not FairseqAdam and type(fused).__name__ == type(stock).__name__
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert_close(fused.state_dict(), stock.state_dict(), atol=tolerance, rtol=tolerance)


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
        flags = "--optimizer sgd --lr 0.1 --amp"
        built = build(flags)
        trainer = Trainer(config(flags), built.task, built.model, built.criterion)
        trainer.optimizer._grad_scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        with metrics.aggregate(new_root=True):
            trainer.train_step([batch()])
        return built.model.state_dict()

    assert_close(after_update(128.0), after_update(1.0))
