"""A run takes its unsaid flags from the checkpoint that it starts from."""

import shutil

import pytest
from torch.testing import assert_close

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import SettingError
from tests.support.commands import STOCK, error_of, generate, hydra_train, tool, train
from tests.support.models import parse

CRITERION = "--criterion moe_label_smoothed_cross_entropy"
QUICK = "--disable-validation --max-update"
UNUSUAL = """--moe-route-by sentence --moe-top-k 3 --moe-router sigmoid --moe-eom 0.2 --dropout 0.2
    --moe-capacity-factor 1 --moe-batch-prioritized-routing --activation-fn gelu --decoder-moe-freq 1"""


@pytest.mark.parametrize(
    "task",
    [
        "-s de -t en",
        "--task translation_multi_simple_epoch --lang-pairs en-fr,en-de --langs fr,de,en --decoder-langtok",
    ],
)
def test_a_run_resumed_with_no_model_flags_is_the_same_run(prepared, tmp_path, task):
    whole = train(prepared, tmp_path / "whole", f"{UNUSUAL} {task} {QUICK} 4")
    train(prepared, tmp_path / "parts", f"{UNUSUAL} {task} {QUICK} 2")
    resumed = train(prepared, tmp_path / "parts", f"{QUICK} 4", CRITERION)
    assert resumed.series() == whole.series()[2:]
    expected, actual = (
        Checkpoint.read(tmp_path / f"{n}/checkpoint_last.pt") for n in ("whole", "parts")
    )
    assert_close(actual.weights, expected.weights, atol=0, rtol=0)
    assert actual.card.languages == expected.card.languages


def test_a_recipe_goes_on_from_a_checkpoint_of_other_sizes(prepared, multilingual, tmp_path):
    flags = f"checkpoint.finetune_from_model={multilingual} task.lang_pairs=en-fr"
    flags += (
        " ~model.moe_expert_count ~model.encoder_normalize_before ~model.decoder_normalize_before"
    )
    result = hydra_train(prepared, tmp_path, "multilingual", flags)
    assert "--dropout changes from 0.0 to 0.1" in result.output
    tuned = Checkpoint.read(tmp_path / "checkpoint_last.pt")
    assert (tuned.settings()["encoder_embed_dim"], tuned.settings()["moe_expert_count"]) == (32, 4)
    assert (tuned.card.languages.pairs, tuned.card.languages.targets) == (("en-fr",), ("de", "fr"))
    assert len(generate(prepared, tmp_path / "checkpoint_last.pt", "-t de").translations) == 21


def test_an_upcycled_and_a_pruned_model_fine_tune_with_no_model_flags(data, tmp_path):
    train(data, tmp_path, f"{QUICK} 1", STOCK)
    dense = tmp_path / "checkpoint_last.pt"
    unsaid = train(data, tmp_path / "0", f"--finetune-from-model {dense}", check=False)
    assert "fairseq-moe upcycle" in error_of(unsaid)
    tool(f"upcycle {dense} --moe-expert-count 6 --moe-freq 1 --output {tmp_path}/6.pt")
    tool(f"prune {tmp_path}/6.pt --keep 3 --repair-steps 2 --data {data} --output {tmp_path}/3.pt")
    for count in (6, 3):
        start = f"--finetune-from-model {tmp_path}/{count}.pt {QUICK} 1"
        train(data, tmp_path / str(count), start, CRITERION)
        weights = Checkpoint.read(tmp_path / f"{count}/checkpoint_last.pt").weights
        assert len(weights["encoder.layers.0.moe_layer.router.weight"]) == count


def test_a_flag_that_keeps_the_meaning_is_applied_logged_and_saved(data, trained, tmp_path):
    shutil.copy(trained, tmp_path)
    flags = "--moe-top1-expert --moe-bias-update-rate 0.01 --moe-balance-scope update --store-ema"
    result = train(data, tmp_path, f"{flags} {QUICK} 152")
    assert "--moe-top-k changes from 2 to 1" in result.output
    saved = Checkpoint.read(tmp_path / "checkpoint_last.pt")
    assert saved.weights["encoder.layers.1.moe_layer.router.balance.bias"].any()
    result = train(data, tmp_path, f"--moe-top-k 2 --moe-balance-scope batch {QUICK} 153")
    assert "--moe-top-k changes from 1 to 2" in result.output
    discarded = train(data, tmp_path, "--moe-bias-update-rate 0", check=False)
    assert "would discard the bias" in error_of(discarded)


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-router sigmoid",
        "--moe-route-by sentence",
        "--moe-expert-count 8",
        "--moe-freq 1",
        "--decoder-moe-freq 0",
        "--moe-expert-ffn-dim 7",
        "--moe-shared-experts 1",
        "--moe-cmr",
        "--encoder-embed-dim 64",
        "--decoder-layers 4",
        "--encoder-attention-heads 4",
        "--activation-fn gelu",
        "--encoder-normalize-before",
        "--decoder-learned-pos",
        "--no-scale-embedding",
    ],
)
def test_a_flag_that_changes_the_meaning_is_refused_by_name(trained, flags):
    with pytest.raises(SettingError, match=f"^{flags}.* does not fit {trained}"):
        parse(f"--finetune-from-model {trained} {flags}")


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-expert-ffn-dim 48",
        "--encoder-moe-freq 2",
        "--share-decoder-input-output-embed",
        "--moe-router balanced",
        "--max-source-positions 50",
        "--arch moe_transformer_big",
    ],
)
def test_another_spelling_of_the_same_model_is_accepted(trained, flags):
    args = parse(f"--restore-file {trained} {flags}", "")
    assert (args.encoder_embed_dim, args.decoder_attention_heads, args.moe_expert_count) == (
        32,
        2,
        4,
    )


def test_the_flags_of_one_run_are_not_inherited(data, tmp_path):
    flags = "--moe-dispatch einsum --checkpoint-activations --moe-capacity-factor 1"
    train(data, tmp_path, f"{flags} --moe-batch-prioritized-routing {QUICK} 1")
    args = parse(f"--save-dir {tmp_path} --no-moe-batch-prioritized-routing", "")
    assert (args.moe_dispatch, args.checkpoint_activations) == ("auto", False)
    assert (args.moe_capacity_factor, args.moe_batch_prioritized_routing) == (1, False)


def test_an_override_that_changes_the_meaning_is_refused(data, trained):
    result = generate(data, trained, "--model-overrides \"{'moe_expert_count': 2}\"", check=False)
    assert "--moe-expert-count 2 does not fit" in error_of(result)


def test_a_language_with_no_tag_is_refused(multilingual):
    with pytest.raises(SettingError, match="names cs, for which the model has no tag"):
        parse(f"--finetune-from-model {multilingual} --lang-pairs en-cs", "")


def test_a_stock_checkpoint_with_no_arch_is_told_which_to_give(data, tmp_path):
    train(data, tmp_path / "stock", f"{QUICK} 1", STOCK)
    flags = f"{QUICK} 1 --finetune-from-model {tmp_path}/stock/checkpoint_last.pt"
    advice = "--arch moe_transformer --moe-freq 0"
    assert advice in error_of(train(data, tmp_path / "new", flags, CRITERION, check=False))
    train(data, tmp_path / "new", f"{flags} {advice}", CRITERION)
