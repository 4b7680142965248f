"""fairseq-train and fairseq-hydra-train."""

import math
import re
from functools import partial

import pytest
import torch
from fairseq import metrics
from fairseq.trainer import Trainer
from torch.testing import assert_close

from tests.support import faults
from tests.support.commands import MOE, STOCK, USER_DIR, generate, hydra_train, train
from tests.support.models import batch, build, config

KEYS = {"moe_gate_loss", "moe_z_loss", "moe_max_load", "moe_unused", "moe_dropped", "moe_entropy"}
PRECISIONS = ["--fp16", "--memory-efficient-fp16", "--bf16", "--memory-efficient-bf16", "--amp"]
SHORT = "--max-update 12 --dropout 0 --disable-validation --fp16-init-scale 4 --amp-init-scale 4"


def load(folder):
    return torch.load(folder / "checkpoint_last.pt", weights_only=True)


@pytest.fixture(scope="module")
def fp32_run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("fp32"), SHORT)


def test_log_has_the_moe_keys_and_the_loss_falls(fp32_run):
    assert {key for key in fp32_run.logs("train_inner")[-1] if "moe" in key} == KEYS
    assert fp32_run.series()[-1] < fp32_run.series()[0] - 1


def test_log_counts_all_parameters_and_the_active_ones(fp32_run):
    total = sum(weight.numel() for weight in build(words=132).model.parameters())
    idle = 2 * 2 * (2 * 32 * 48 + 32 + 48)  # Two experts in each of two layers.
    assert f"parameters: {total:,} in all, {total - idle:,} active" in fp32_run.output
    assert "expert model params" not in fp32_run.output


@pytest.mark.parametrize("dispatch", ["sorted", "einsum"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_follows_fp32_and_decodes_in_fp16(
    data, tmp_path, fp32_run, precision, dispatch
):
    result = train(
        data,
        tmp_path,
        f"{SHORT} {precision} --moe-dispatch {dispatch}",
        prepare=faults.amp_on_the_cpu,
    )
    assert result.series() == pytest.approx(fp32_run.series(), rel=0.03)
    assert result.series("gnorm") != fp32_run.series("gnorm")
    if precision != "--amp":
        weight = load(tmp_path)["model"]["encoder.layers.1.moe_layer.experts.fc1.weight"]
        assert torch.equal(weight, weight.to(torch.half if "fp16" in precision else torch.bfloat16))
    rows = generate(data, tmp_path / "checkpoint_last.pt", "--fp16 --beam 2 --max-len-b 6").rows(
        "H"
    )
    assert len(rows) == 40
    assert all(math.isfinite(float(score)) for score, _ in rows)


@pytest.mark.parametrize("precision", ["--fp16", "--memory-efficient-fp16"])
def test_overflowing_updates_are_skipped_and_change_no_state(data, tmp_path, precision):
    """At one batch an epoch, a run that starts with overflows must end where a clean one does."""
    flags = f"""{precision} --train-subset valid --max-tokens 4000 --max-update 3 --store-ema
        --disable-validation --save-interval 99"""
    forced = train(data, tmp_path / "forced", f"{flags} --fp16-init-scale {2**18}")
    scales = re.findall(r"gradient overflow detected.*scale to: ([\d.]+)", forced.output)
    assert len(scales) >= 2
    clean = train(data, tmp_path / "clean", f"{flags} --fp16-init-scale {int(float(scales[-1]))}")
    assert "overflow detected" not in clean.output
    assert forced.series() == clean.series()
    actual, expected = load(tmp_path / "forced"), load(tmp_path / "clean")
    assert_close(actual["model"], expected["model"], atol=0, rtol=0)
    assert_close(actual["extra_state"]["ema"], expected["extra_state"]["ema"], atol=0, rtol=0)
    assert_close(*(state["last_optimizer_state"]["state"] for state in (actual, expected)))


@pytest.mark.parametrize("precision", ["", "--fp16 --fp16-init-scale 4", "--memory-efficient-bf16"])
def test_an_interrupted_run_resumes_to_the_same_losses(data, tmp_path, precision):
    flags = f"""{precision} --dropout 0.2 --encoder-layerdrop 0.2 --update-freq 2 --clip-norm 1
        --moe-capacity-factor 1.2 --checkpoint-activations --disable-validation"""
    whole = train(data, tmp_path / "whole", f"{flags} --max-update 8")
    parts = [train(data, tmp_path / "parts", f"{flags} --max-update {stop}") for stop in (4, 8)]
    assert parts[0].series() + parts[1].series() == whole.series()
    assert_close(
        load(tmp_path / "parts")["model"], load(tmp_path / "whole")["model"], atol=0, rtol=0
    )


@pytest.mark.parametrize("flags", ["", "--sentence-avg"])
def test_accumulation_does_not_change_the_weight_of_the_auxiliary_losses(flags):
    def after_update(samples):
        settings = f"{flags} --moe-gate-loss-wt 1 --moe-z-loss-wt 1 --optimizer sgd --lr 1"
        built = build(settings)
        with metrics.aggregate(new_root=True):
            Trainer(config(settings), built.task, built.model, built.criterion).train_step(samples)
        return built.model.state_dict()

    assert_close(after_update([batch(), batch()]), after_update([batch()]))


def test_training_and_decoding_in_deterministic_mode(data, tmp_path):
    options = {"prepare": partial(torch.use_deterministic_algorithms, True)}
    result = train(data, tmp_path, "--max-update 2 --moe-capacity-factor 1", **options)
    assert all(map(math.isfinite, result.series()))
    checkpoint = tmp_path / "checkpoint_last.pt"
    assert len(generate(data, checkpoint, "--max-len-b 5", **options).translations) == 40


@pytest.mark.parametrize("model", [MOE, STOCK], ids=["moe", "stock"])
def test_ema_keeps_every_weight_of_a_pre_norm_model(data, tmp_path, model):
    flags = "--store-ema --ema-decay 0 --encoder-normalize-before --decoder-normalize-before"
    train(data, tmp_path, f"{flags} --max-update 3 --disable-validation", model)
    state = load(tmp_path)
    weights = [name for name in state["model"] if name.endswith((".weight", ".bias"))]
    assert "decoder.layer_norm.weight" in weights
    for name in weights:
        assert_close(state["extra_state"]["ema"][name], state["model"][name])


@pytest.mark.parametrize("flags", ["--fp16 --fp16-init-scale 4", "--checkpoint-activations"])
def test_the_consistency_loss_pulls_the_two_passes_together(data, tmp_path, flags):
    flags += " --dropout 0.2 --max-update 25 --moe-consistency-wt"
    weak, strong = (train(data, tmp_path / wt, f"{flags} {wt}") for wt in ("0.01", "10"))
    assert strong.series("moe_consistency")[-1] < 0.7 * weak.series("moe_consistency")[-1]
    assert strong.series("wpb") == train(data, tmp_path / "0", f"{flags} 0").series("wpb")
    assert "valid_moe_consistency" not in strong.logs("valid")[0]


def test_a_stock_criterion_works_without_a_balancing_loss(data, tmp_path):
    flags = "--criterion cross_entropy --moe-balance-loss none --max-update 2 --no-save"
    assert len(train(data, tmp_path, flags).series()) == 2


def test_pruned_layers_keep_their_kind_through_fine_tuning(data, trained, tmp_path):
    flags = f"--finetune-from-model {trained} --encoder-layers-to-keep 1"
    for stop in (1, 2):  # The second run resumes from a checkpoint that is pruned already.
        assert len(train(data, tmp_path, f"{flags} --max-update {stop}").series()) == 1
    assert "encoder.layers.0.moe_layer.router.weight" in load(tmp_path)["model"]
    assert len(generate(data, tmp_path / "checkpoint_last.pt").translations) == 40


def test_a_diverged_run_says_so(data, tmp_path):
    result = train(data, tmp_path, "--lr 1e30 --max-update 9", check=False)
    assert result.output.endswith("gradients are Nan/Inf\n")


@pytest.mark.parametrize("name", ["tiny", "iwslt", "base_fp16"])
def test_each_recipe_trains(data, tmp_path, name):
    result = hydra_train(data, tmp_path, name, "checkpoint.no_save=true common.fp16_init_scale=1")
    assert len(result.series("moe_gate_loss")) == 2
    assert all(map(math.isfinite, result.series()))
    assert ("loss_scale" in result.logs("train_inner")[-1]) == ("fp16" in name)


def test_a_recipe_checkpoint_holds_its_settings_and_takes_overrides(data, tmp_path):
    overrides = "+model.encoder.layers=2 model.moe_top_k=1 common.memory_efficient_bf16=true"
    hydra_train(data, tmp_path, "tiny", f"{overrides} common.user_dir={USER_DIR}")
    state, checkpoint = load(tmp_path), tmp_path / "checkpoint_last.pt"
    assert "encoder.layers.2.fc1.weight" not in state["model"]
    assert torch.equal(*(w := state["model"]["decoder.layers.2.fc1.weight"], w.bfloat16().float()))
    scores = [
        generate(data, checkpoint, f"--max-len-b 3 --model-overrides {change}").rows("H")
        for change in ("{}", "\"{'moe_top_k': 3}\"")
    ]
    assert scores[0] != scores[1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+model.moe_expert_cuont=4", "the nearest is moe_expert_count"),
        ("model.moe_top_k=two", "--moe-top-k cannot be 'two'"),
        ("common.user_dir=/no/such/folder", "FileNotFoundError: /no/such/folder"),
        ("common.fp16=true common.bf16=true", "--fp16 contradicts --bf16"),
        ("model.moe_top_k=9", "--moe-top-k 9 is more than"),
    ],
)
def test_a_bad_recipe_is_refused(data, tmp_path, override, message):
    result = hydra_train(data, tmp_path, "tiny", override, check=False)
    assert result.code != 0
    assert message in result.output.splitlines()[-1]
