"""average, upcycle, prune and report."""

import json
import re
from html import escape

import pytest
import torch
from torch.testing import assert_close

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.report.page import render
from tests.support.commands import PAIRS, STOCK, generate, refusal, tool, train
from tests.support.models import batch, logits_of


@pytest.fixture(scope="module")
def dense(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    train(data, folder, "--max-update 20 --disable-validation", STOCK)
    return folder / "checkpoint_last.pt"


def edited(source, target, edit):
    checkpoint = Checkpoint.read(source)
    edit(checkpoint)
    checkpoint.write(target)
    return target


def test_average_is_the_mean_and_keeps_integers_and_ties(data, trained, tmp_path):
    def scaled(factor):
        def edit(checkpoint):
            for tensor in {t.data_ptr(): t for t in checkpoint.weights.values()}.values():
                tensor *= factor
            checkpoint.weights["steps"] = torch.tensor([2**40 + factor])

        return edited(trained, tmp_path / f"{factor}.pt", edit)

    tool(f"average {scaled(1)} {scaled(2)} {scaled(6)} --output {tmp_path}/mean.pt")
    mean, original = Checkpoint.read(tmp_path / "mean.pt").weights, Checkpoint.read(trained).weights
    assert mean.pop("steps").item() == 2**40 + 6
    assert_close(mean, {key: 3 * tensor for key, tensor in original.items()})
    assert (
        mean["encoder.embed_tokens.weight"].data_ptr()
        == mean["decoder.embed_tokens.weight"].data_ptr()
    )
    tool(f"average {trained} {trained} --output {tmp_path}/mean.pt --force")
    assert generate(data, tmp_path / "mean.pt").rows("H") == generate(data, trained).rows("H")


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-freq 1 --moe-eom 0.2 --moe-fom 0.1 --moe-cmr --moe-shared-experts 1",
        "--moe-top1-expert --moe-router hash",
    ],
)
def test_an_upcycled_model_gives_the_dense_logits(dense, tmp_path, flags):
    assert not tool(f"upcycle {dense} {flags} --output {tmp_path}/moe.pt").output
    assert_close(
        logits_of(tmp_path / "moe.pt", batch()), logits_of(dense, batch()), atol=1e-4, rtol=0
    )


def test_an_upcycled_model_translates_the_same_and_trains_on(data, dense, tmp_path):
    tool(f"upcycle --moe-expert-count 4 {dense} --output {tmp_path}/moe.pt")
    assert generate(data, tmp_path / "moe.pt").translations == generate(data, dense).translations
    train(data, tmp_path, f"--finetune-from-model {tmp_path}/moe.pt --store-ema --max-update 3")
    experts = Checkpoint.read(tmp_path / "checkpoint_last.pt").weights[
        "decoder.layers.1.moe_layer.experts.fc1.weight"
    ]
    assert 0 < (experts[0] - experts[1]).abs().max() < 0.05
    assert (
        "differently" in tool(f"upcycle {dense} --moe-top-k 1 --output {tmp_path}/top1.pt").output
    )


def silence_expert_2(checkpoint):
    checkpoint.settings()["moe_bias_update_rate"] = 0.1
    for name in checkpoint.moe_layers:
        checkpoint.weights[f"{name}.moe_layer.router.balance.bias"] = torch.tensor([0, 0, -9.0, 0])


def test_prune_removes_an_unused_expert_and_the_report_flags_it(data, trained, tmp_path):
    model = edited(trained, tmp_path / "model.pt", silence_expert_2)
    tool(f"prune {model} --data {data} --keep 3 --output {tmp_path}/pruned.pt")
    assert (tmp_path / "pruned.pt").stat().st_size < model.stat().st_size
    tool(f"report {model} --data {data} --json --output {tmp_path}/report.json")
    tool(f"report {model} --data {data} --output {tmp_path}/report.html")
    key = "encoder.layers.1.moe_layer.experts.fc2.weight"
    assert torch.equal(
        Checkpoint.read(tmp_path / "pruned.pt").weights[key],
        Checkpoint.read(model).weights[key][[0, 1, 3]],
    )
    assert len(generate(data, tmp_path / "pruned.pt").translations) == 40

    layers, page = (
        json.loads((tmp_path / "report.json").read_text()),
        (tmp_path / "report.html").read_text(),
    )
    words = (data.parent / "valid.en").read_text().split()
    encoder = layers["encoder.layers.1"]
    assert (encoder["tokens"], sum(encoder["load"]), encoder["unused"]) == (
        len(words) + 24,
        2 * (len(words) + 24),
        [2],
    )
    shown, marks = (
        {token for tokens in encoder[f"characteristic_{kind}"] for token in tokens}
        for kind in ("tokens", "marks")
    )
    assert shown and shown <= set(filter(str.isalpha, words))
    assert "</s>" in marks and not any(map(str.isalpha, marks))
    assert "2 of 8 experts are unused" in page and f"{encoder['entropy']:.2f}" in page
    assert not re.search(r'(src|href)="(?!data:)', page)

    encoder["characteristic_tokens"][0] = [markup := "<script>alert(1)</script>"]
    page = render(markup, {markup: encoder})
    assert markup not in page and page.count(escape(markup)) == 5


@pytest.mark.parametrize("top_k", [1, 2])
def test_extracting_a_language_changes_none_of_its_translations(multilingual_data, tmp_path, top_k):
    task = f"--task translation_multi_simple_epoch --lang-pairs {PAIRS} --encoder-langtok src --decoder-langtok"
    train(
        multilingual_data,
        tmp_path,
        f"{task} --moe-route-by language --moe-top-k {top_k} --max-update 9"
        " --moe-bias-update-rate 0.02",
    )
    model, flags = tmp_path / "checkpoint_last.pt", f"--data {multilingual_data} --output"
    tool(f"prune {model} --keep {top_k + 1} --lang-pair en-cs {flags} {tmp_path}/cs.pt")
    whole, part = (
        generate(multilingual_data, path, f"{task} -s en -t cs --max-len-b 6")
        for path in (model, tmp_path / "cs.pt")
    )
    assert part.translations == whole.translations
    assert_close(
        *([float(score) for score, _ in result.rows("H")] for result in (part, whole)),
        atol=1e-4,
        rtol=0,
    )
    assert not tool(f"report {model} --json {flags} {tmp_path}/report.json").output
    loads = json.loads((tmp_path / "report.json").read_text())["decoder.layers.1"][
        "load_by_language"
    ]
    assert {pair: sum(map(bool, load)) for pair, load in loads.items()} == dict.fromkeys(
        PAIRS.split(","), top_k
    )


def test_no_string_from_a_checkpoint_is_evaluated(multilingual_data, tmp_path):
    train(
        multilingual_data,
        tmp_path,
        f"--task translation_multi_simple_epoch --lang-pairs {PAIRS} --max-update 1",
    )
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"

    def plant(checkpoint):
        for group in ("task", "model", "optimizer"):
            checkpoint.settings(group).update(
                dict.fromkeys(("left_pad_source", "langtoks", "adam_betas"), code)
            )

    model = edited(tmp_path / "checkpoint_last.pt", tmp_path / "model.pt", plant)
    tool(
        f"prune {model} --keep 2 --repair-steps 2 --data {multilingual_data} --output {tmp_path}/pruned.pt"
    )
    assert not (tmp_path / "ran").exists()


def test_bad_input_gets_one_sentence_and_no_output(
    data, multilingual_data, trained, dense, tmp_path
):
    (tmp_path / "cut.pt").write_bytes(trained.read_bytes()[:5000])
    (tmp_path / "notes.txt").write_text("hello")
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    for flags, message in {
        f"average {trained} {tmp_path}/cut.pt": "cut.pt is truncated",
        f"average {tmp_path}/notes.txt": "is no checkpoint",
        f"average {tmp_path}/absent.pt": "absent.pt is not a file",
        f"average {trained} {dense}": "does not match",
        f"upcycle {tmp_path}/other.pt": "not a fairseq checkpoint",
        f"upcycle {trained}": "has experts already",
        f"upcycle {dense} --moe-top-k 9": "--moe-top-k 9",
        f"upcycle {dense} --moe-route-by language": "a tag for the target language",
        f"upcycle {dense} --moe-precision int8": "--moe-precision does not apply",
        f"prune {trained} --data {data} --keep 1": "--keep cannot be 1",
        f"prune {dense} --data {data} --keep 2": "has no moe_transformer experts",
        f"report {trained} --data {multilingual_data}": "dict.en.txt is not the model's",
        f"report {trained} --data {data} --subset other": "other",
        f"report {trained} --data {data} --lang-pair en-fr": "does not translate en-fr",
    }.items():
        assert message in refusal(f"{flags} --output", tmp_path / "output")
    assert "--force" in refusal(f"average {trained} --output", tmp_path / "notes.txt")
    assert "is an input" in refusal(
        f"average {tmp_path}/cut.pt --force --output", tmp_path / "cut.pt"
    )
    assert (tmp_path / "notes.txt").read_text() == "hello"


def test_gated_grouped_and_placed_experts_go_through_the_tools(data, tmp_path):
    flags = "--activation-fn swiglu --encoder-normalize-before --decoder-normalize-before"
    train(data, tmp_path, f"{flags} --moe-freq 0 --max-update 9 --disable-validation")
    blocks = (
        "--moe-expert-count 6 --moe-expert-groups 2 --encoder-moe-layers 0 --moe-shared-experts 1"
    )
    tool(f"upcycle checkpoint_last.pt {blocks} --output moe.pt", cwd=tmp_path)
    tool(f"prune moe.pt --keep 4 --data {data} --output pruned.pt", cwd=tmp_path)
    tool(f"report pruned.pt --data {data} --json --output report.json", cwd=tmp_path)
    assert list(json.loads((tmp_path / "report.json").read_text())) == [
        "encoder.layers.0",
        "decoder.layers.1",
    ]
    dense, pruned = (
        logits_of(tmp_path / name, batch()) for name in ("checkpoint_last.pt", "pruned.pt")
    )
    assert_close(pruned, dense, atol=1e-4, rtol=0)
    int8 = generate(
        data,
        tmp_path / "pruned.pt",
        "--max-len-b 3 --model-overrides \"{'moe_precision': 'int8'}\"",
    )
    assert len(int8.translations) == 40
    uneven = refusal(
        f"prune {tmp_path}/moe.pt --keep 5 --data {data} --output", tmp_path / "output"
    )
    assert "--moe-expert-groups 2" in uneven
