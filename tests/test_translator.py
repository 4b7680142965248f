"""`Translator`, against fairseq's own commands."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fairseq_moe import Translator
from fairseq_moe.errors import InputError, SettingError
from tests.support.commands import STOCK, generate, hydra_train, train
from tests.support.models import edited
from tests.support.searches import hold

FEW = "--max-update 30 --dropout 0 --disable-validation"
AS_TEXT = "--max-len-b 200 --remove-bpe sentencepiece"
MANY = "--task translation_multi_simple_epoch --lang-pairs en-de,de-en,en-fr"


@pytest.fixture(scope="module")
def translator(multilingual):
    return Translator(multilingual)


@pytest.fixture(scope="module")
def lines(prepared):
    return (prepared.parent / "test.en").read_text().splitlines()


def assert_as_generate(prepared, path, source, target, beam=5):
    text = (prepared.parent / f"test.{source}").read_text().splitlines()
    expected = generate(prepared, path, f"-s {source} -t {target} --beam {beam} {AS_TEXT}")
    actual = Translator(path).translate(text, source, target, beam, split=False)
    assert actual == expected.texts and any(actual)


@pytest.mark.parametrize("beam", [1, 5])
def test_it_translates_as_fairseq_generate(prepared, bilingual, multilingual, beam):
    assert_as_generate(prepared, bilingual, "en", "de", beam)
    assert_as_generate(prepared, multilingual, "en", "fr", beam)


@pytest.mark.parametrize(
    "flags",
    [
        "--encoder-langtok src --decoder-langtok --moe-route-by language --fp16",
        "--encoder-langtok tgt --lang-tok-style mbart --moe-route-by language --decoder-learned-pos",
        "--encoder-langtok src --decoder-langtok --lang-tok-replacing-bos-eos --moe-cmr",
    ],
)
def test_each_way_of_tagging(prepared, tmp_path, flags):
    train(prepared, tmp_path, f"{FEW} {MANY} {flags} --fp16-init-scale 4")
    assert_as_generate(prepared, tmp_path / "checkpoint_last.pt", "de", "en", 2)


def test_a_stock_transformer_and_a_recipe_s_model(prepared, tmp_path):
    train(prepared, tmp_path / "stock", f"{FEW} -s en -t de", STOCK)
    hydra_train(prepared, tmp_path, "tiny", "+task.source_lang=en +task.target_lang=de")
    source = (prepared.parent / "test.en").read_text().splitlines()
    stock = tmp_path / "stock/checkpoint_last.pt"
    flags = f"-s en -t de {AS_TEXT}"
    assert Translator(stock).translate(source) == generate(prepared, stock, flags).texts
    assert_as_generate(prepared, tmp_path / "checkpoint_last.pt", "en", "de", 1)


def test_it_imports_neither_fairseq_nor_the_compiler(multilingual):
    code = f"""import sys, torch
state = torch.get_rng_state()
from fairseq_moe import Translator
assert Translator({str(multilingual)!r}).translate("the dog sleeps", target_lang="de")
assert torch.equal(state, torch.get_rng_state())
print([name for name in ("fairseq", "omegaconf", "torch._dynamo", "sympy") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("seed", range(4))
def test_a_line_is_its_sentences_whatever_its_neighbours(translator, lines, seed, monkeypatch):
    rng = random.Random(seed)
    sentences = [f"{line.capitalize()}!" for line in lines]
    alone = {each: translator.translate(each, target_lang="de", beam=2) for each in sentences}
    groups = [rng.sample(sentences, rng.choice([0, 1, 1, 2, 5])) for _ in range(20)]
    hold(monkeypatch, rng.randint(1, 60))
    text = [
        rng.choice([" ", "\t ", "\n"]).join(group) + rng.choice(["", " \r\n"]) for group in groups
    ]
    expected = [" ".join(filter(None, map(alone.get, group))) for group in groups]
    assert translator.translate(iter(text), target_lang="de", beam=2) == expected


@pytest.mark.parametrize(
    "options", [{"workers": 3}, {"compile": True}, {"compile": True, "workers": 2}]
)
def test_workers_and_compiling_change_no_translation(multilingual, translator, lines, options):
    expected = translator.translate(lines, "en", "fr")
    other = Translator(multilingual, **options)
    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(lambda _: other.translate(lines, "en", "fr"), range(3))) == [expected] * 3
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "--workers cannot be 0"),
        ({"precision": "bf16", "compile": True}, "fp32 or int8"),
    ],
)
def test_what_cannot_run_is_refused_at_once(multilingual, options, message):
    with pytest.raises(SettingError, match=message):
        Translator(multilingual, **options)


def test_threads_get_their_own_answers(multilingual, lines):
    shared, targets = Translator(multilingual), ["de", "fr"] * 4
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda name: shared.translate(lines, target_lang=name), targets))
    assert results == [shared.translate(lines, target_lang=name) for name in targets]
    assert results[0] != results[1]


def test_a_sentence_beyond_the_model_is_translated_in_parts(translator, lines, caplog):
    long = " ".join(lines * 12)
    coder = translator.coders.of("en", "de")[0]
    parts = list(map(coder.decode, coder.in_parts(coder.encode([long])[0], 100)))
    assert " ".join(parts) == long
    expected = " ".join(translator.translate(parts, target_lang="de", beam=1))
    assert translator.translate(["", long], target_lang="de", beam=1) == ["", expected]
    assert any("line 2: a sentence has" in message for message in caplog.messages)


def test_the_limit_follows_each_sentence_and_a_cut_is_named(bilingual, tmp_path, caplog):
    def never_end(state):
        weights = state["model"]
        weights["decoder.layers.1.final_layer_norm.weight"].zero_()
        weights["decoder.layers.1.final_layer_norm.bias"].fill_(1)
        weights["decoder.embed_tokens.weight"][300] = 1

    endless = Translator(edited(bilingual, tmp_path / "endless.pt", never_end))
    endless.translate(["the dog", "the " * 150], beam=1)
    assert sorted(caplog.messages) == [
        "warning: line 1: a translation was cut at 200 pieces.",
        "warning: line 2: a translation was cut at 500 pieces.",
    ]


@pytest.mark.parametrize(
    ("precision", "compile"), [("fp16", False), ("bf16", False), ("int8", False), ("int8", True)]
)
def test_other_precisions_mostly_agree(multilingual, translator, lines, precision, compile):
    narrow = Translator(multilingual, precision, compile=compile)
    # This model soon babbles, where any rounding changes its words. So the rest is checked by logits.
    pairs = zip(*(each.translate(lines, "en", "de") for each in (narrow, translator)), strict=True)
    assert sum(ours.split()[:2] == exact.split()[:2] for ours, exact in pairs) > len(lines) * 2 / 3
    ids = torch.randint(4, 300, (2, 8, 9))
    with torch.no_grad():
        assert 0 < (narrow.model(*ids) - translator.model(*ids)).abs().mean() < 0.05
    assert narrow.parameter_counts == translator.parameter_counts
    with torch.autocast("cpu"):
        under_autocast = translator.translate(lines, "en", "de")
    assert under_autocast == translator.translate(lines, "en", "de")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --target-lang .*: de or fr"),
        ({"target_lang": "cs"}, "no target language cs; --target-lang can be de, fr"),
        ({"target_lang": "tgt"}, "no target language tgt"),
        ({"target_lang": "de", "source_lang": "ru"}, "no source language ru.*de, en, fr"),
        ({"target_lang": "de", "beam": 0}, "--beam cannot be 0"),
    ],
)
def test_wrong_settings_are_refused(translator, options, message):
    with pytest.raises(SettingError, match=message):
        translator.translate([], **options)


def test_wrong_inputs_are_refused(translator, trained, bilingual, tmp_path):
    with pytest.raises(InputError, match="line 2 has more than 1,000,000 characters"):
        translator.translate(["a", "a " * 500_001], target_lang="de")
    with pytest.raises(InputError, match="no SentencePiece tokeniser"):
        Translator(trained)
    with pytest.raises(SettingError, match="--device cuda"):
        Translator(bilingual, device="cuda")

    def diverge(state):
        state["model"]["decoder.layers.0.fc1.bias"].fill_(torch.nan)

    with pytest.raises(InputError, match="NaN"):
        Translator(edited(bilingual, tmp_path / "nan.pt", diverge)).translate("the dog")
