"""`--eval-bleu`, which the multilingual task gains, and which scores plain text."""

import re
from statistics import mean

import pytest
import torch

from tests.support.commands import (
    STOCK,
    USER_DIR,
    error_of,
    hydra_train,
    run,
    run_ranks,
    tool,
    train,
    training_flags,
)

PAIRS = ("en-de", "en-fr")
TASK = "--task translation_multi_simple_epoch --lang-pairs en-de,en-fr"
BLEU = """--eval-bleu --eval-bleu-args '{"beam": 2}' --max-tokens-valid 150"""
STILL = f"{TASK} {BLEU} --lr 1e-12 --max-update 1 --dropout 0"


def figures(result):
    log = result.logs("valid")[-1]
    return {key[6:]: float(log[key]) for key in log if re.match("valid_(bleu|loss)", key)}


@pytest.fixture(scope="module")
def alone(prepared, multilingual, tmp_path_factory):
    flags = f"{STILL} --finetune-from-model {multilingual}"
    return figures(train(prepared, tmp_path_factory.mktemp("alone"), flags))


def test_each_direction_scores_as_it_does_alone(prepared, multilingual, alone):
    flags = f"evaluate {multilingual} --testpref {prepared.parent}/valid --beam 2 --json"
    (scores,) = tool(flags).json["models"]
    for pair in PAIRS:
        assert alone[f"bleu_{pair}"] == pytest.approx(scores["directions"][pair]["BLEU"], abs=1e-3)
        overrides = f"--model-overrides \"{{'source_lang': 'en', 'target_lang': '{pair[3:]}'}}\""
        output = run(
            "validate",
            f"{prepared} --user-dir {USER_DIR} --path {multilingual} --batch-size 9 {overrides}",
        )
        loss = float(re.findall(r"\| loss (\S+)", output.output)[-1])
        assert alone[f"loss_{pair}"] == pytest.approx(loss, abs=2e-3)
    assert alone["bleu"] == pytest.approx(scores["mean"]["BLEU"], abs=1e-3) and alone["bleu"] > 0
    assert alone["loss_mean"] == pytest.approx(mean(alone[f"loss_{p}"] for p in PAIRS), abs=2e-3)


def test_the_bilingual_task_scores_text_and_not_pieces(prepared, bilingual, tmp_path):
    flags = f"{BLEU} --lr 1e-12 --max-update 1 --finetune-from-model {bilingual}"
    logged = figures(train(prepared, tmp_path, flags))["bleu"]
    flags = f"evaluate {bilingual} --testpref {prepared.parent}/valid --beam 2 --json"
    assert logged == pytest.approx(tool(flags).json["models"][0]["mean"]["BLEU"], abs=0.01)


@pytest.mark.parametrize("sharding", [1, 2])
def test_two_ranks_give_the_same_figures(prepared, multilingual, alone, tmp_path, sharding):
    flags = f"{STILL} --finetune-from-model {multilingual} --moe-expert-parallel-size {sharding}"
    results = run_ranks("train", training_flags(prepared, tmp_path, flags), 2)
    assert figures(results[0]) == pytest.approx(alone, abs=2e-3)


def test_the_best_checkpoint_has_the_highest_bleu_and_patience_ends_the_run(
    prepared, multilingual, tmp_path
):
    flags = f"""{TASK} {BLEU} --finetune-from-model {multilingual} --lr 0.03 --max-update 60
        --best-checkpoint-metric bleu --patience 2 --save-interval-updates 2 --keep-interval-updates 1"""
    result = train(prepared, tmp_path, flags)
    scores = [float(log["valid_bleu"]) for log in result.logs("valid")]
    assert "early stop" in result.output and scores[-3] == max(scores) > min(scores)
    assert torch.load(tmp_path / "checkpoint_best.pt")["extra_state"]["val_loss"] == max(scores)


def test_stock_models_other_tags_and_recipes(prepared, tmp_path):
    short = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 5}' --max-update 1"""
    tags = "--encoder-langtok src --decoder-langtok --lang-tok-replacing-bos-eos"
    assert "bleu_en-fr" in figures(train(prepared, tmp_path / "a", f"{TASK} {tags} {short}", STOCK))
    overrides = "task.lang_pairs=en-de +task.eval_bleu=true dataset.disable_validation=false"
    assert "bleu_en-de" in figures(hydra_train(prepared, tmp_path, "multilingual", overrides))
    result = train(prepared, tmp_path / "b", f"{TASK} {short} --valid-subset train", check=False)
    assert "--valid-subset" in error_of(result)
