import re
import shutil

import pytest

from fairseq_moe.errors import InputError, SettingError, flag
from fairseq_moe.flags.declared import FLAGS
from fairseq_moe.flags.fork import FORK_FLAGS
from fairseq_moe.plugin import MoETransformerModel
from fairseq_moe.plugin.criterion import MoECriterionConfig
from tests.support.commands import LM_ARCH, ROOT, STOCK, USER_DIR, error_of, generate, run, train
from tests.support.models import build

REFUSED = [
    "--moe-top-k 5",
    "--moe-top-k 0",
    "--moe-expert-count 0",
    "--moe-capacity-factor -1",
    "--moe-capacity-factor nan",
    "--moe-freq -1",
    "--moe-freq 3",
    "--decoder-moe-freq 3",
    "--moe-expert-ffn-dim 0",
    "--encoder-moe-layers 2",
    "--decoder-moe-layers=-1",
    "--encoder-moe-layers one",
    "--encoder-moe-layers 1 --encoder-moe-freq 1",
    "--moe-expert-groups 3",
    "--moe-expert-groups 4",
    "--moe-top-groups 2",
    "--moe-expert-groups 2 --moe-router hash",
    "--moe-expert-groups 2 --moe-balance-loss load_importance",
    f"--moe-route-by sentence {LM_ARCH}",
    f"--moe-router expert_choice {LM_ARCH}",
    f"--encoder-moe-layers 1 {LM_ARCH}",
    f"--scale-attn {LM_ARCH}",
    f"--character-embeddings {LM_ARCH}",
    "--moe-top1-expert --moe-top-k 2",
    "--moe-gate-loss-wt -1",
    "--moe-z-loss-wt -1",
    "--moe-consistency-wt -1",
    "--moe-gate-loss-combine-method mean",
    "--moe-router expert_choice",
    "--moe-route-by language",
    "--moe-route-by sentence --moe-router hash",
    "--moe-gate-noise 1 --moe-router hash",
    "--moe-balance-scope update --moe-capacity-factor 1",
    "--moe-balance-scope update --moe-router balanced",
    "--moe-balance-scope update --moe-balance-loss load_importance",
    "--moe-batch-prioritized-routing",
    "--moe-second-expert-policy random --moe-top-k 3",
    "--moe-eom 1",
    "--moe-bias-update-rate 0.1 --moe-balance-loss load_importance",
    "--moe-second-expert-policy random --moe-router sigmoid",
    "--moe-expert-parallel-size 3",
    "--moe-expert-parallel-size 2",
    "--cmr-gate-drop 0.1",
    "--moe-eval-capacity-token-fraction 0.25",
    "--moe-normalize-expert-grad sqrt_world_size",
    "--moe-gate-loss-transform neg_log",
    "--alternate-ffn-embed-dim 64",
    "--alternate-decoder-ffn-embed-dim 64",
    "--moe-local-drop 0.2",
    "--use-tutel-moe",
    "--cmr-log-lang-gates",
    "--moe-cmr-xgpu",
    "--encoder-attention-heads 5",
    "--decoder-output-dim 8",
    "--encoder-layers-to-keep 0,2",
    "--adaptive-softmax-cutoff 10,20",
    "--quant-noise-pq 0.1",
    "--quant-noise-scalar 0.1",
    "--base-layers 1",
    "--cross-self-attention",
    "--no-cross-attention",
    "--encoder-xformers-att-config {}",
]


@pytest.mark.parametrize("flags", REFUSED)
def test_a_bad_setting_is_refused_by_name(flags):
    with pytest.raises(SettingError, match=re.split("[ =]", flags)[0]):
        build(flags)


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--moe-top-k 5", "--moe-expert-count"),
        ("--moe-expert-count 0", "1 or more"),
        ("--moe-capacity-factor -1", "0 or more"),
        ("--criterion label_smoothed_cross_entropy", "moe_label_smoothed_cross_entropy"),
        ("--moe-gate-loss-wt 0.5 --moe-balance-loss none", "drop it"),
        ("--moe-balance-loss load_importance --moe-gate-noise 0", "--moe-gate-noise"),
        ("--cmr-gate-loss-wt 1 --moe-cmr --moe-balance-scope update", "--moe-balance-scope"),
        ("--cmr-gate-loss-wt 1", "--moe-cmr"),
        ("--moe-consistency-wt 1 --dropout 0", "--dropout 0.1"),
        ("--moe-bias-update-rate 0.1 --criterion cross_entropy", "--criterion"),
        ("--criterion moe_cross_entropy", "moe_label_smoothed_cross_entropy"),
        ("--is-moe", "drop it"),
    ],
)
def test_the_command_stops_before_training_with_one_sentence(data, tmp_path, flags, fix):
    result = train(data, tmp_path, flags + " --max-update 1", check=False)
    last_line = result.output.splitlines()[-1]
    assert result.code != 0
    assert last_line.startswith("error: ")
    assert flags.split()[0] in last_line and fix in last_line
    assert "Traceback" not in result.output and "begin training" not in result.output


def test_the_criterion_refuses_a_stock_architecture(data, tmp_path):
    flags = "--criterion moe_label_smoothed_cross_entropy --max-update 1"
    assert train(data, tmp_path, flags, STOCK, check=False).output.endswith("moe_transformer.\n")


@pytest.mark.parametrize("override", ["{'moe_dispach': 'einsum'}", "{'moe_dispatch': 'fast'}"])
def test_a_bad_override_is_refused(data, trained, override):
    result = generate(data, trained, f'--model-overrides "{override}"', check=False)
    assert result.code != 0
    assert "dispatch" in result.output.splitlines()[-1]


def test_the_manual_lists_every_flag():
    ours = [*FLAGS, *MoECriterionConfig.__annotations__]
    for page, names in (("flags", ours), ("fork", FORK_FLAGS)):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if f"`{flag(name)}`" not in text] == []


def test_help_lists_our_flags():
    output = run("train", f"--user-dir {USER_DIR} --arch moe_transformer --help").output
    assert [name for name in [*FLAGS, "moe_gate_loss_wt"] if flag(name) not in output] == []


def test_a_task_with_no_source_is_refused(data, tmp_path):
    shutil.copy(data / "dict.en.txt", tmp_path / "dict.txt")
    assert "--task" in error_of(train(tmp_path, tmp_path, "--task language_modeling", check=False))


def test_a_missing_embedding_file_is_named():
    with pytest.raises(InputError, match="--encoder-embed-path absent"):
        build("--encoder-embed-path absent.vec")


def test_a_subclass_hears_that_the_stock_builders_are_not_called():
    class Frozen(MoETransformerModel):
        build_embedding = None

    with pytest.raises(SettingError, match="build_embedding would never"):
        Frozen.build_model(None, None)
