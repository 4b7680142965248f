"""The real fairseq-train on several gloo ranks."""

import re
import shlex
import subprocess
from functools import partial
from statistics import mean

import pytest
import torch
from torch.testing import assert_close

import fairseq_moe.plugin  # noqa: F401
from fairseq_moe.cli.paths import USER_DIR
from fairseq_moe.errors import SettingError
from fairseq_moe.plugin.hooks.sharded_gradients import check_sharding
from tests.support import faults
from tests.support.commands import BIN, generate, run, run_ranks, train, training_flags
from tests.support.models import config, edited

EXACT = """--dropout 0 --clip-norm 1 --lr 0.002 --adam-eps 1e-5 --moe-gate-loss-wt 0.1 --max-tokens 200
    --store-ema --ema-fp32 --ema-decay 0.5 --disable-validation"""
SCOPES = {"batch": "", "update": "--moe-balance-scope update --moe-bias-update-rate 0.01"}
SHARDED = "--moe-expert-parallel-size 2"


def train_ranks(data, folder, ranks, flags, **options):
    return run_ranks("train", training_flags(data, folder, flags), ranks, **options)


def layout(ranks, shards):
    return f"--update-freq {4 // ranks} --moe-expert-parallel-size {shards}"


def load(folder):
    state = torch.load(folder / "checkpoint_last.pt", weights_only=True)
    moments = state["last_optimizer_state"]["state"]
    return [state["model"], moments, *map(state["extra_state"].get, ("ema", "ema_fp32_params"))]


def assert_same_run(results, expected):
    for key in ("loss", "gnorm"):
        actual = [value for result in results for value in result.series(key)]
        assert actual == pytest.approx(expected.series(key), abs=1.001e-3)


@pytest.fixture(scope="module")
def one_rank(data, tmp_path_factory):
    folders = {scope: tmp_path_factory.mktemp(scope) for scope in SCOPES}
    flags = f"{EXACT} {layout(1, 1)} --max-update 10"
    return {s: (train(data, f, f"{flags} {SCOPES[s]}"), f) for s, f in folders.items()}


def test_sharded_experts_train_with_the_consistency_loss(data, tmp_path):
    flags = "--dropout 0.2 --moe-consistency-wt 1 --max-update 4 --disable-validation"
    alone = train(data, tmp_path / "alone", f"{flags} {layout(1, 1)}")
    shared = train_ranks(data, tmp_path / "shared", 2, f"{flags} {layout(2, 2)}")[0]
    for key in ("loss", "moe_consistency"):  # Their noise differs.
        assert shared.series(key) == pytest.approx(alone.series(key), rel=0.1)


def every_layout():
    quick = {
        (2, 1, "update", "legacy_ddp"),
        (2, 2, "batch", "legacy_ddp"),
        (4, 1, "batch", "pytorch_ddp"),
        (4, 2, "update", "pytorch_ddp"),
        (4, 4, "batch", "pytorch_ddp"),
    }
    for ranks, shards in ((2, 1), (2, 2), (4, 1), (4, 2), (4, 4)):
        for scope in SCOPES:
            for backend in ("pytorch_ddp", "legacy_ddp"):
                case = ranks, shards, scope, backend
                yield pytest.param(*case, marks=() if case in quick else pytest.mark.slow)


@pytest.mark.parametrize(("ranks", "shards", "scope", "backend"), list(every_layout()))
def test_layout_changes_neither_the_run_nor_the_checkpoint(
    data, tmp_path, one_rank, ranks, shards, scope, backend
):
    flags = (
        f"{EXACT} {layout(ranks, shards)} {SCOPES[scope]} --ddp-backend {backend} --max-update 10"
    )
    expected, folder = one_rank[scope]
    assert_same_run(train_ranks(data, tmp_path, ranks, flags)[:1], expected)
    assert_close(load(tmp_path), load(folder), atol=1e-3, rtol=0)


def test_a_run_resumes_mid_epoch_on_other_layouts_and_translates_in_one_process(
    data, tmp_path, one_rank
):
    expected, folder = one_rank["update"]
    flags = f"{EXACT} {SCOPES['update']}"
    results = [
        train_ranks(data, tmp_path, 2, f"{flags} {layout(2, 2)} --max-update 3")[0],
        train(data, tmp_path, f"{flags} {layout(1, 1)} --max-update 6"),
        train_ranks(data, tmp_path, 4, f"{flags} {layout(4, 2)} --max-update 10")[0],
    ]
    assert_same_run(results, expected)
    assert_close(load(tmp_path), load(folder), atol=1e-3, rtol=0)
    assert len(generate(data, tmp_path / "checkpoint_last.pt", "--max-len-b 4").translations) == 40


def test_no_batch_is_replayed_or_skipped_when_the_ranks_do_not_divide_the_offset(data, tmp_path):
    flags, seen = "--max-tokens 1500 --max-epoch 1 --disable-validation", []
    for ranks, stop in ((1, 3), (2, 4), (3, 99)):
        results = train_ranks(
            data, tmp_path, ranks, f"{flags} --max-update {stop}", prepare=faults.report_batches
        )
        lines = re.findall("SENTENCES (.*)", "".join(result.output for result in results))
        seen += map(int, " ".join(lines).split())
    assert sorted(seen) == list(range(1500))


@pytest.mark.parametrize("shards", [1, 2])
def test_no_hang_with_layerdrop_recomputation_dummy_batches_and_bleu(data, tmp_path, shards):
    flags = f"""--moe-expert-parallel-size {shards} --moe-freq 1 --dropout 0.1 --moe-eom 0.1
        --encoder-layerdrop 0.3 --decoder-layerdrop 0.3 --checkpoint-activations --bf16
        --train-subset test --batch-size 8 --update-freq 2 --max-epoch 5 --max-tokens-valid 100
        --eval-bleu --eval-bleu-args '{{"beam": 2, "max_len_a": 1, "max_len_b": 1}}'
        --validate-interval 5 --save-interval 5"""
    result = train_ranks(data, tmp_path, 2, flags)[0]
    assert result.series("bsz")[:2] == [32, 8]  # Five batches, so an epoch ends in a dummy.
    together = result.logs("valid")[-1]

    flags = f"{data} --user-dir {USER_DIR} --task translation --path {tmp_path}/checkpoint_last.pt"
    flags += " --max-tokens 100 --log-format json"
    alone = (run("validate", flags) if shards > 1 else run_ranks("validate", flags, 2)[0]).logs(
        "valid"
    )[-1]
    assert float(together["valid_loss"]) == pytest.approx(float(alone["valid_loss"]), abs=0.02)
    assert float(together["valid_bleu"]) == pytest.approx(float(alone["valid_bleu"]), abs=1)


def test_sharding_changes_nothing_for_gated_grouped_and_placed_experts(data, tmp_path):
    flags = f"{EXACT} --activation-fn swiglu --moe-expert-groups 2 --encoder-moe-layers 0 --max-update 4"
    expected = train(data, tmp_path / "alone", f"{flags} {layout(1, 1)}")
    assert_same_run(train_ranks(data, tmp_path, 2, f"{flags} {layout(2, 2)}")[:1], expected)
    assert_close(load(tmp_path), load(tmp_path / "alone"), atol=1e-3, rtol=0)


def test_a_spawned_rank_reports_a_bad_flag_in_one_sentence(data, tmp_path):
    flags = training_flags(data, tmp_path, "--cpu --distributed-world-size 2 --moe-top-k 9")
    result = subprocess.run([BIN / "fairseq-train", *flags.split()], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith("error: --moe-top-k 9")
    assert "Traceback" not in result.stderr


def test_a_rank_whose_experts_get_no_token(data, tmp_path):
    flags = f"{SHARDED} --moe-top-k 1 --max-update 3 --no-save"
    result = train_ranks(data, tmp_path, 2, flags, prepare=faults.everything_to_expert_0)[0]
    assert result.series("moe_unused") == [6, 6, 6]


def test_an_overflow_in_one_shard_is_skipped_by_all_and_masters_resume(data, tmp_path):
    flags = f"{SHARDED} --fp16 --fp16-init-scale 4 --disable-validation"
    results = train_ranks(
        data, tmp_path, 2, f"{flags} --max-update 4", prepare=faults.expert_overflow
    )
    assert results[0].output.count("gradient overflow detected") == 1
    assert results[0].series("loss_scale") == [4, 4, 2, 2]
    assert all(weight.isfinite().all() for weight in load(tmp_path)[0].values())
    assert train_ranks(data, tmp_path, 2, f"{flags} --max-update 5")[0].series("loss_scale") == [2]


@pytest.mark.parametrize("fault", [faults.out_of_memory, faults.killed])
def test_a_failed_rank_ends_the_job_with_an_error(data, tmp_path, fault):
    results = train_ranks(
        data, tmp_path, 2, f"{SHARDED} --max-update 9", check=False, prepare=fault
    )
    assert all(result.code != 0 for result in results)
    assert len(results[0].series()) == 2


def test_a_resume_is_refused_if_a_rank_lacks_the_checkpoint(data, trained, tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0/checkpoint_last.pt").symlink_to(trained)
    results = train_ranks(data, ".", 2, "", check=False, prepare=partial(faults.own_disk, tmp_path))
    assert all("is not the same on every rank" in result.output for result in results)


def test_ranks_resume_from_files_of_their_own(data, trained, tmp_path):
    """As under FSDP's --use-sharded-state, where their sizes differ."""
    for rank in range(2):
        path = tmp_path / f"checkpoint_last-shard{rank}.pt"
        edited(trained, path, lambda state, rank=rank: state.update(more=torch.ones(99 * rank)))
    flags = "--max-update 151 --no-save --disable-validation"
    assert len(train_ranks(data, tmp_path, 2, flags, prepare=faults.own_file)[0].series()) == 1


def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole(data, tmp_path):
    train(data, tmp_path, "--max-update 1")
    before = (tmp_path / "checkpoint_last.pt").read_bytes()
    result = train(
        data,
        tmp_path,
        "--max-update 2",
        check=False,
        prepare=faults.killed_while_copying_a_checkpoint,
    )
    assert result.code == -9
    assert (tmp_path / "checkpoint_last.pt").read_bytes() == before


def test_rows_travel_unpadded_in_the_autocast_dtype_and_no_shard_is_all_reduced(data, tmp_path):
    flags = f"{SHARDED} --ddp-backend legacy_ddp --max-update 1 --disable-validation --encoder-moe-freq 0"
    results = train_ranks(data, tmp_path, 2, flags, prepare=faults.autocast_and_report_traffic)
    sent = re.findall(r"SENT (\w+) torch.(\w+) (\d+)", "".join(result.output for result in results))
    rows = [
        (dtype, int(size)) for name, dtype, size in sent if "to_all" in name and "float" in dtype
    ]
    assert {dtype for dtype, _ in rows} == {"bfloat16"}
    trips, top_k, width = 4, 2, 32
    assert sum(size for _, size in rows) == trips * top_k * width * results[0].series("wpb")[0]
    shared, own = (
        int(n.replace(",", "")) for n in re.findall(r"model params: ([\d,]+)", results[0].output)
    )
    assert max(int(size) for name, _, size in sent if name == "all_reduce") == shared
    assert own == 4 * (2 * 32 * 48 + 32 + 48) // 2


@pytest.mark.parametrize(
    "flags",
    ["--ddp-backend fully_sharded", "--ddp-backend slowmo", "--zero-sharding os", "--use-bmuf"],
)
def test_other_engines_are_refused_with_sharded_experts(flags):
    with pytest.raises(SettingError, match=flags):
        check_sharding(config(flags))


@pytest.mark.parametrize("launcher", ["fairseq", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_launchers(data, tmp_path, one_rank, launcher):
    """From another folder, with the package both installed and named by path."""
    command = {
        "fairseq": f"{BIN}/fairseq-train --distributed-world-size 2",
        "torchrun": f"{BIN}/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 {BIN}/fairseq-train",
    }[launcher]
    flags = training_flags(data, tmp_path, f"--cpu {EXACT} {layout(2, 2)} --max-update 10")
    subprocess.run(shlex.split(f"{command} {flags}"), cwd=tmp_path, check=True, timeout=180)
    assert_close(load(tmp_path), load(one_rank["batch"][1]), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_bf16_runs_agree_however_the_update_is_split(data, tmp_path, seed):
    def losses(pieces, ranks):
        # Grouped shuffling gives both layouts the same sentences in each update. The rate is low
        # because at a high one this grammar is learnt in sudden steps, at updates set by chance.
        flags = f"""--bf16 --label-smoothing 0.1 --lr 0.001 --seed {seed} --max-update 300 --no-save
            --max-tokens 9999 --validate-interval 99 --grouped-shuffling
            --required-batch-size-multiple 1 --batch-size {60 // pieces}
            --update-freq {pieces // ranks} --moe-expert-parallel-size {ranks}"""
        result = train_ranks(data, tmp_path, ranks, flags)[0]
        trimmed_mean = mean(sorted(result.series()[-100:])[10:-10])
        return trimmed_mean, float(result.logs("valid")[-1]["valid_loss"])

    four, two = losses(4, 2), losses(2, 1)
    assert four == pytest.approx(two, rel=0.03)


def test_frozen_sharded_experts_are_saved_and_loaded_whole(data, tmp_path, trained):
    flags = (
        f"{SHARDED} --finetune-from-model {trained} --moe-train-only routers --disable-validation"
    )
    train_ranks(data, tmp_path, 2, f"{flags} --max-update 2")
    before, after = torch.load(trained)["model"], load(tmp_path)[0]
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert moved == {key for key in before if ".router." in key}
