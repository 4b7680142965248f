"""How `prune` repairs a model. tests/checkpoints/test_selection.py has which experts it keeps."""

import shutil
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fairseq_moe import Translator
from fairseq_moe.checkpoints import loading
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.checkpoints.reading import read_tensors
from fairseq_moe.tools.batches import Sentence, alike_in_length
from fairseq_moe.tools.prune import prune
from fairseq_moe.tools.records import open_model, records
from fairseq_moe.tools.repair import distillation, layer_fit, stages, text
from tests.support.commands import (
    LM_ARCH,
    MOE,
    MOE_LM,
    divergences,
    refusal,
    run,
    tool,
    train,
)
from tests.support.models import batch, logits_of

STEPS = 30


def weights_of(path):
    return Checkpoint.read(path).weights


def sample_of(model, prefix, tokens=10**5):
    return text.sample_of_text(Checkpoint.read(model), str(prefix), None, tokens)


def divergence_on_test_set(prepared, whole, pruned):
    """By torch's own KL, from the files."""
    sentences = sample_of(whole, prepared.parent / "test")
    (only,) = alike_in_length(sentences, Checkpoint.read(whole))
    theirs, ours = (
        open_model(Checkpoint.read(path))(*only[1:]).log_softmax(1) for path in (whole, pruned)
    )
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()


@pytest.fixture(scope="module")
def dropped(prepared, multilingual, tmp_path_factory):
    path = tmp_path_factory.mktemp("dropped") / "model.pt"
    flags = f"--data {prepared} --keep 2 --repair-steps 0 --output {path}"
    assert not tool(f"prune {multilingual} {flags}").output
    return path


def test_the_repair_wins_back_most_of_the_loss_and_changes_only_moe_layers(
    prepared, multilingual, dropped, tmp_path
):
    before, model = multilingual.read_bytes(), tmp_path / "model.pt"
    flags = f"--data {prepared} --keep 2 --repair-steps 100 --output {model}"
    first, fitted, distilled = divergences(tool(f"prune {multilingual} {flags}").output)
    assert first > fitted > distilled and multilingual.read_bytes() == before
    plain, repaired = (divergence_on_test_set(prepared, multilingual, p) for p in (dropped, model))
    assert repaired < plain / 4 and first == pytest.approx(plain, rel=0.5)
    old = weights_of(dropped)
    changed = {key for key, new in weights_of(model).items() if not torch.equal(new, old[key])}
    assert changed == {key for key in old if ".moe_layer." in key}
    assert Translator(model).translate(["the dog sees a cat"], "en", "fr")[0].isupper()


def test_raw_text_repairs_as_its_binarised_form_does(prepared, bilingual, tmp_path):
    """Two processes, so it also shows that a run repeats."""
    raw = f"--validpref {prepared.parent}/valid --trainpref {prepared.parent}/train"
    for name, flags in (("raw", raw), ("data", f"--data {prepared}")):
        result = tool(
            f"prune {bilingual} {flags} --keep 2 --repair-steps 9 --output {tmp_path}/{name}"
        )
        first, *repaired = divergences(result.output)
        assert min(repaired) < first
    assert_close(weights_of(tmp_path / "raw"), weights_of(tmp_path / "data"), atol=0, rtol=0)


def test_validation_text_alone_repairs(prepared, multilingual, dropped, tmp_path):
    folder = shutil.copytree(prepared, tmp_path / "bin", ignore=shutil.ignore_patterns("train*"))
    prune(multilingual, folder, 2, tmp_path / "model.pt", repair_steps=STEPS)
    plain, repaired = (
        divergence_on_test_set(prepared, multilingual, path)
        for path in (dropped, tmp_path / "model.pt")
    )
    assert repaired < plain / 2


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-router cosine --moe-cmr --moe-eom 0.2 --moe-fom 0.1 --moe-top-k 1",
        "--moe-router sigmoid --moe-expert-groups 2 --moe-top-groups 2 --moe-bias-update-rate 0.01"
        " --moe-shared-experts 1 --activation-fn swiglu",
        "--moe-router expert_choice --decoder-moe-freq 0",
        "--moe-router balanced --moe-route-by sentence --moe-capacity-factor 1",
        "--task translation_multi_simple_epoch --lang-pairs en-de,en-fr --encoder-langtok tgt"
        " --decoder-langtok --moe-route-by language --moe-top-k 1 --moe-expert-count 8",
        LM_ARCH,
    ],
)
def test_each_repair_helps_each_kind_of_layer(data, prepared, tmp_path, monkeypatch, capsys, flags):
    folder, model = prepared if "--task" in flags else data, MOE
    if flags == LM_ARCH:
        folder, model = tmp_path / "bin", MOE_LM
        splits = "--trainpref train.en --validpref valid.en"
        run("preprocess", f"--only-source {splits} --destdir {folder}", cwd=data.parent)
    train(folder, tmp_path, f"{flags} --max-update 70 --disable-validation", model)
    keep = 1 if "--moe-top-k 1" in flags else 2
    for idle in (layer_fit, distillation):
        with monkeypatch.context() as patch:
            patch.setattr(idle, "PACE", 0)
            prune(
                tmp_path / "checkpoint_last.pt",
                folder,
                keep,
                tmp_path / idle.__name__,
                repair_steps=20,
            )
        first, fitted, distilled = divergences(capsys.readouterr().err)
        assert (distilled if idle is layer_fit else fitted) < 0.9 * first


def test_fairseq_reads_the_repaired_model_as_we_do(data, trained, tmp_path):
    prune(trained, data, 2, tmp_path / "model.pt", repair_steps=5)
    sample, model = batch(), open_model(Checkpoint.read(tmp_path / "model.pt"))
    ours = model(*map(sample["net_input"].get, ("src_tokens", "prev_output_tokens")))
    assert_close(logits_of(tmp_path / "model.pt", sample), ours)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_packed_model_is_judged_and_written_in_its_precision(
    prepared, multilingual, tmp_path, capsys, precision
):
    packed, model = tmp_path / "packed.pt", tmp_path / "model.pt"
    tool(f"pack {multilingual} --precision {precision} --output {packed}")
    prune(packed, prepared, 2, model, repair_steps=STEPS)
    printed = divergences(capsys.readouterr().err)

    def kinds(path):
        return {k: getattr(v, "dtype", "int8") for k, v in read_tensors(path)["model"].items()}

    assert kinds(model) == kinds(packed)
    whole = Checkpoint.read(packed)
    sentences = text.sample_of_data(whole, prepared, "valid", None, stages.tokens_for(STEPS))
    judge = stages.Judge(Checkpoint.read(model), whole, stages.held_back_of(sentences), False)
    assert round(judge.divergence, 4) == min(printed) < printed[0] / 2


@pytest.mark.parametrize("pace", [1e4, float("inf")])
def test_a_repair_that_does_harm_is_undone(
    prepared, multilingual, dropped, tmp_path, monkeypatch, capsys, pace
):
    for module in (layer_fit, distillation):
        monkeypatch.setattr(module, "PACE", pace)
    prune(multilingual, prepared, 2, tmp_path / "model.pt", repair_steps=3)
    assert capsys.readouterr().err.count("undone") == 2
    assert_close(weights_of(tmp_path / "model.pt"), weights_of(dropped), atol=0, rtol=0)


def test_a_model_on_disk_is_only_fitted(prepared, multilingual, tmp_path, monkeypatch, capsys):
    prune(multilingual, prepared, 2, tmp_path / "loaded.pt", repair_steps=STEPS)
    loaded = divergences(capsys.readouterr().err)
    monkeypatch.setattr(loading, "MOST_BYTES", 0)
    prune(multilingual, prepared, 2, tmp_path / "on-disk.pt", repair_steps=STEPS)
    said = capsys.readouterr().err
    assert "only fitted" in said and divergences(said) == pytest.approx(loaded[:2], rel=0.1)


def test_with_no_room_for_a_layer_or_no_text_experts_are_only_dropped(
    prepared, multilingual, dropped, tmp_path, monkeypatch, capsys
):
    for language, line in (("en", "the dog sees a cat"), ("de", "der Hund sieht eine Katze")):
        (tmp_path / f"one.{language}").write_text(line)
    prune(multilingual, None, 2, tmp_path / "1.pt", lang_pair="en-de", validpref=f"{tmp_path}/one")
    assert "a second sentence" in capsys.readouterr().err
    monkeypatch.setattr(loading, "memory_bytes", int)
    prune(multilingual, prepared, 2, tmp_path / "model.pt")
    assert "the memory to train one layer" in capsys.readouterr().err
    assert_close(weights_of(tmp_path / "model.pt"), weights_of(dropped))


def test_bad_flags_get_one_sentence(prepared, multilingual, tmp_path):
    command, train_text = (
        f"prune {multilingual} --data {prepared} --keep 2",
        prepared.parent / "train",
    )
    for flags, message in {
        "--repair-steps -1": "--repair-steps cannot be -1",
        f"--repair-steps 0 --trainpref {train_text}": "--trainpref is for the repair",
        f"--trainpref {tmp_path}/absent": "absent.en",
    }.items():
        assert message in refusal(f"{command} {flags} --output", tmp_path / "output")
    flags = f"{command} --trainpref {train_text} --force --output"
    assert "is an input" in refusal(flags, prepared.parent / "train.fr")


def test_a_train_split_that_cannot_be_read_gives_way_to_the_subset(prepared, bilingual, tmp_path):
    data = shutil.copytree(prepared, tmp_path / "data", ignore=shutil.ignore_patterns("train*.bin"))
    (data / "train.en-de.en.gz").touch(), (data / "train.en-de.de.gz").touch()
    flags = f"--data {data} --keep 2 --repair-steps 2 --output {tmp_path}/small.pt"
    assert len(divergences(tool(f"prune {bilingual} {flags}").output)) == 3


def test_raw_training_text_needs_a_tokeniser(data, trained, tmp_path):
    flags = f"prune {trained} --data {data} --trainpref {data.parent}/train --keep 2 --output"
    assert "--trainpref needs" in refusal(flags, tmp_path / "small.pt")


def test_the_sample_mixes_directions_evenly_and_reads_only_the_start(
    prepared, multilingual, tmp_path, monkeypatch
):
    monkeypatch.setattr(text, "MOST_LINES", 1000)
    for language in ("en", "de", "fr"):
        lines = (prepared.parent / f"train.{language}").read_bytes()
        (tmp_path / f"huge.{language}").write_bytes(lines + b"\xff no text\n")
    sentences, tokens = sample_of(multilingual, tmp_path / "huge", 8000), Counter()
    for sentence in sentences:
        tokens[sentence.language] += sentence.length
    assert tokens == pytest.approx({"en-de": 4000, "en-fr": 4000}, abs=60)
    assert {sentence.language for sentence in sentences[:20]} == set(tokens)


def test_copies_keep_their_tags_and_their_language():
    sentences = [
        Sentence(name, [*range(start, start + 20)], [*range(start + 20, start + 40)])
        for name, start in (("en-de", 100), ("en-fr", 200))
    ]
    filled = text.filled_up(sentences, 2000)
    assert filled[:2] == sentences and len(filled) == 100
    swaps = 0
    for copy, original in zip(filled, 50 * sentences, strict=True):
        for new, old in zip(copy[1:], original[1:], strict=True):
            assert (new[:2], new[-2:]) == (old[:2], old[-2:]) and set(new[2:-2]) <= set(old[2:-2])
            swaps += sum(a != b for a, b in zip(new, old, strict=True))
    assert 0.1 < swaps / (200 * 16) < 0.2


def test_the_whole_layer_gives_the_outputs_of_its_examples(prepared, bilingual, tmp_path):
    """It is routed by sentence, and its examples are drawn across batches."""
    whole = Checkpoint.read(bilingual)
    batches = alike_in_length(sample_of(bilingual, prepared.parent / "train", 5000), whole, 700)
    examples = layer_fit.examples_in(records(whole, batches), tmp_path)
    for name, layer in open_model(whole).moe_layers().items():
        tokens, hints, expected = next(examples[name].draws(torch.device("cpu")))
        assert 800 < len(tokens) < 2048
        assert_close(layer(tokens, hints=hints)[0], expected)


def test_the_divergence_and_its_gradient_are_torchs_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(distillation, "MOST_LOGITS", 4 * 50)
    layer, rows = torch.nn.Linear(8, 50), []
    ours, theirs = torch.randn(19, 8, requires_grad=True), torch.randn(19, 8)
    logs = (layer(each).log_softmax(1) for each in (ours, theirs))
    expected = F.kl_div(*logs, reduction="sum", log_target=True)
    layer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert_close(distillation.divergence(ours, theirs, layer), expected)
    gradient = distillation.divergence_gradient(ours, theirs, layer)
    assert_close(gradient, torch.autograd.grad(expected, ours)[0])
    assert max(rows) == 4


def test_the_rows_of_padding_that_a_gpu_keeps_change_nothing(
    prepared, multilingual, tmp_path, monkeypatch, capsys
):
    prune(multilingual, prepared, 2, tmp_path / "packed.pt", repair_steps=9)
    packed = divergences(capsys.readouterr().err)
    monkeypatch.setattr("fairseq_moe.kernels.hardware.pays_per_operation", bool)
    prune(multilingual, prepared, 2, tmp_path / "padded.pt", repair_steps=9)
    assert divergences(capsys.readouterr().err) == pytest.approx(packed, rel=0.02)
