"""`--arch moe_transformer_lm`. tests/test_promises.py covers it too."""

import json
import re

import pytest
import torch
from torch.testing import assert_close

from fairseq_moe.compat.patching import REGISTRY
from fairseq_moe.plugin import MoELanguageModel
from tests.support.commands import (
    LM_ARCH,
    MOE_LM,
    SMALL_LM,
    STOCK_LM,
    USER_DIR,
    error_of,
    hydra_train,
    interactive,
    refusal,
    run,
    run_ranks,
    tool,
    train,
    training_flags,
)
from tests.support.models import batch, build, loss_and_gradients

LEARN = "--max-update 120 --sample-break-mode eos --disable-validation --save-interval 9"


@pytest.fixture(scope="module")
def text(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monolingual")
    splits = " ".join(f"--{split}pref {split}.en" for split in ("train", "valid", "test"))
    run("preprocess", f"--only-source {splits} --destdir {folder}", cwd=data.parent)
    return folder


@pytest.fixture(scope="module")
def model(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("language-model")
    train(text, folder, f"{LEARN} --decoder-learned-pos", MOE_LM)
    return folder / "checkpoint_last.pt"


def perplexity(text, checkpoint, flags=""):
    flags = f"{text} --user-dir {USER_DIR} --path {checkpoint} {flags}"
    return float(
        re.findall(r"Perplexity: ([\d.]+)", run("eval_lm", f"{flags} --num-workers 0").output)[-1]
    )


@pytest.mark.parametrize(
    "flags",
    [
        SMALL_LM,
        "--task language_modeling --decoder-layers 1 --decoder-embed-dim 32",
        f"{SMALL_LM} --decoder-normalize-before --share-decoder-input-output-embed --decoder-learned-pos",
        f"{SMALL_LM} --decoder-input-dim 20 --layernorm-embedding --activation-fn gelu",
    ],
)
def test_with_no_experts_it_is_the_stock_model(flags):
    with REGISTRY.undone():
        stock = build("", f"--arch transformer_lm {flags} --criterion label_smoothed_cross_entropy")
        expected = loss_and_gradients(stock, batch())
    ours = build("", f"{LM_ARCH} {flags} --moe-freq 0 --criterion moe_label_smoothed_cross_entropy")
    assert_close(*(dict(each.model.named_parameters()) for each in (ours, stock)), atol=0, rtol=0)
    assert_close(loss_and_gradients(ours, batch())[:2], expected[:2], atol=1e-4, rtol=1e-4)


def test_eval_lm_agrees_with_validation_in_any_batch_and_precision(text, model):
    flags = f"{text} --user-dir {USER_DIR} --path {model} --valid-subset test --max-tokens 400"
    validated = float(run("validate", f"{flags} --log-format json").logs("test")[-1]["test_ppl"])
    assert validated < 20  # Of 60 words.
    for flags in ("--batch-size 1", "--max-tokens 4000", "--fp16", "--bf16"):
        assert perplexity(text, model, flags) == pytest.approx(validated, rel=0.01)


def test_both_searches_and_the_file_alone_continue_a_prompt(text, model, tmp_path):
    prompts, flags = ["the dog", "a small", ""], "--buffer-size 3 --batch-size 3"
    fast = interactive(tmp_path, model, prompts, flags).translations
    stock = interactive(
        text, model, prompts, f"{flags} --model-overrides \"{{'moe_search': 'fairseq'}}\""
    )
    assert fast == stock.translations
    for line, prompt in zip(fast, prompts, strict=True):
        assert line.startswith(prompt) and line != prompt
    hub = MoELanguageModel.from_pretrained(str(model.parent), model.name)
    assert hub.sample(prompts[:2], beam=5, max_len_b=30) == fast[:2]
    assert hub.sample("the dog", sampling=True, max_len_b=9).startswith("the dog")
    assert hub.score("the dog sees a cat")["score"] > hub.score("cat a sees dog the")["score"]


def test_it_resumes_with_no_model_flags_and_shards_its_experts(text, tmp_path):
    flags, model = "--dropout 0 --disable-validation --max-update", f"{MOE_LM} --add-bos-token"
    whole = train(text, tmp_path / "whole", f"--update-freq 2 {flags} 4", model)
    sharded = training_flags(text, tmp_path, f"--moe-expert-parallel-size 2 {flags} 2", model)
    first = run_ranks("train", sharded, 2)[0]
    criterion = "--criterion moe_label_smoothed_cross_entropy"
    second = train(text, tmp_path, f"--update-freq 2 {flags} 4", criterion)
    assert first.series() + second.series() == pytest.approx(whole.series(), abs=2e-3)


def test_a_recipe_trains_it(text, tmp_path):
    flags = """task._name=language_modeling +task.tokens_per_sample=16 model._name=moe_transformer_lm
        ~model.share_all_embeddings ~model.encoder_normalize_before +model.decoder_layers=2
        +model.decoder_embed_dim=32 +model.decoder_learned_pos=true +model.decoder_moe_layers=[0]"""
    assert len(hydra_train(text, tmp_path, "tiny", flags).series("moe_gate_loss")) == 2
    weights = torch.load(tmp_path / "checkpoint_last.pt")["model"]
    assert len(weights["decoder.embed_positions.weight"]) == 16 + 2
    assert perplexity(text, tmp_path / "checkpoint_last.pt") > 1


def test_longer_samples_are_scored_or_refused_and_never_skipped(text, model, tmp_path):
    train(text, tmp_path, "--max-update 1 --disable-validation --tokens-per-sample 16", MOE_LM)
    scoring = f"{text} --user-dir {USER_DIR} --num-workers 0 --path"
    outputs = [
        run("eval_lm", f"{scoring} {tmp_path}/checkpoint_last.pt {flags}").output
        for flags in ("", "--tokens-per-sample 100")
    ]
    assert len({re.findall(r"Evaluated (\S+) tokens", output)[0] for output in outputs}) == 1
    for flags in ("--tokens-per-sample 999", "--sample-break-mode none --add-bos-token"):
        assert "learned" in error_of(run("eval_lm", f"{scoring} {model} {flags}", check=False))


def test_a_recipe_fine_tunes_on_longer_samples(text, tmp_path):
    flags = """task._name=language_modeling model._name=moe_transformer_lm +model.decoder_layers=2
        ~model.share_all_embeddings ~model.encoder_normalize_before +model.decoder_embed_dim=32"""
    hydra_train(text, tmp_path, "tiny", f"{flags} +task.tokens_per_sample=16")
    (tmp_path / "new").mkdir()
    start = f"+checkpoint.finetune_from_model={tmp_path}/checkpoint_last.pt"
    tuned = hydra_train(
        text, tmp_path / "new", "tiny", f"{flags} {start} +task.tokens_per_sample=32"
    )
    assert "invalid sizes" not in tuned.output and min(tuned.series("wpb")) > 32
    saved = torch.load(tmp_path / "new/checkpoint_last.pt")["cfg"]["model"]
    assert saved["tokens_per_sample"] == 32


def test_the_tools_take_it(text, model, data, tmp_path):
    train(text, tmp_path, "--max-update 9 --disable-validation", STOCK_LM)
    tool("upcycle checkpoint_last.pt --moe-expert-count 4 --output moe.pt", cwd=tmp_path)
    tool(f"prune moe.pt --keep 2 --data {text} --output pruned.pt", cwd=tmp_path)
    tool("average pruned.pt pruned.pt --output mean.pt", cwd=tmp_path)
    dense, mean = (
        perplexity(text, tmp_path / name, "--tokens-per-sample 64")
        for name in ("checkpoint_last.pt", "mean.pt")
    )
    assert mean == pytest.approx(dense, rel=1e-3)
    tool(f"report {model} --data {text} --json --output report.json", cwd=tmp_path)
    assert list(json.loads((tmp_path / "report.json").read_text())) == ["decoder.layers.1"]
    assert "moe_transformer_lm" in refusal(f"export {model} --output", tmp_path / "theirs")


def test_the_other_task_or_architecture_is_refused(text, data, model, tmp_path):
    translation = train(data, tmp_path, "", LM_ARCH, check=False)
    assert "--task language_modeling" in error_of(translation)
    tuning = train(data, tmp_path, f"--finetune-from-model {model}", check=False)
    assert "needs --arch moe_transformer_lm" in error_of(tuning)
    train(data, tmp_path, "--max-update 1 --disable-validation")
    flags = f"{text} --user-dir {USER_DIR} --path {tmp_path}/checkpoint_last.pt"
    assert "no language model" in error_of(run("eval_lm", flags, check=False))
