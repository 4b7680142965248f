"""Raw text through the hub and fairseq-interactive: its pieces, its language and its lines."""

from unicodedata import normalize

import pytest
from fairseq.data.data_utils import load_indexed_dataset
from fairseq.models.transformer import TransformerModel

from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.plugin import MoETransformerModel
from tests.support.commands import error_of, generate, interactive, tool
from tests.support.models import as_of_0_1_0, edited

CLEAN = "the queen sees a Mädchen 🙂"
UNTIDY = [
    CLEAN.replace(" ", "\t"),
    CLEAN.replace(" ", "\xa0"),
    f"\ufeff{CLEAN}\r",
    normalize("NFD", CLEAN),
    f"  {CLEAN.replace(' ', '  ')} ",
]


def load(path, *data, **overrides):
    return MoETransformerModel.from_pretrained(str(path.parent), path.name, *data, **overrides)


@pytest.fixture(scope="module")
def lines(prepared):
    return (prepared.parent / "test.en").read_text().splitlines()


@pytest.mark.parametrize("way", ["own", "named", "path", "stock class", "0.1.0"])
def test_raw_text_gets_the_pieces_of_prepare(prepared, bilingual, lines, way, tmp_path):
    path = str(prepared / "sentencepiece.bpe.model")
    hub = {
        "own": lambda: load(bilingual),
        "named": lambda: load(bilingual, bpe="sentencepiece"),
        "path": lambda: load(bilingual, bpe="sentencepiece", sentencepiece_model=path),
        "stock class": lambda: TransformerModel.from_pretrained(
            str(bilingual.parent), bilingual.name
        ),
        "0.1.0": lambda: load(edited(bilingual, tmp_path / "old.pt", as_of_0_1_0), str(prepared)),
    }[way]()
    binarised = load_indexed_dataset(str(prepared / "test.en-de.en"))
    assert [hub.encode(line).tolist() for line in lines] == [ids.tolist() for ids in binarised]
    assert {tuple(hub.encode(line).tolist()) for line in UNTIDY} == {
        tuple(hub.encode(CLEAN).tolist())
    }
    assert hub.decode(hub.encode(CLEAN)) == CLEAN


def test_another_tokeniser_is_refused(other_prepared, bilingual):
    path = str(other_prepared / "sentencepiece.bpe.model")
    with pytest.raises(InputError, match="not the model's tokeniser"):
        load(bilingual, bpe="sentencepiece", sentencepiece_model=path)


@pytest.mark.parametrize("flags", ["", "--remove-bpe sentencepiece", "--bpe sentencepiece"])
def test_interactive_reads_untidy_text_and_pieces_alike(prepared, bilingual, flags):
    hub = load(bilingual)
    result = interactive(prepared, bilingual, [*UNTIDY, hub.apply_bpe(CLEAN)], flags)
    assert len({tuple(row) for row in result.rows("S")}) == 1
    assert result.texts == [hub.translate(CLEAN, max_len_b=30)] * 6


def test_pieces_are_answered_in_pieces(prepared, bilingual, lines):
    hub = load(bilingual)
    pieces = hub.translate(list(map(hub.apply_bpe, lines)), max_len_b=30)
    assert pieces == generate(prepared, bilingual).translations
    assert all(line.startswith("▁") for line in pieces)


def test_the_language_is_the_one_asked_for(prepared, multilingual, lines):
    french = generate(prepared, multilingual, "-t fr").texts
    assert all(map(str.isupper, french))
    assert interactive(prepared, multilingual, lines, "-t fr").texts == french
    for_german = load(multilingual, str(prepared), source_lang="en", target_lang="de")
    for hub in (for_german, load(multilingual), load(multilingual, target_lang="de")):
        assert hub.translate(lines, target_lang="fr", max_len_b=30) == french
    assert not any(map(str.isupper, for_german.translate(lines, max_len_b=30)))


def test_a_language_that_is_missing_or_unknown_gets_the_choices(prepared, bilingual, multilingual):
    with pytest.raises(SettingError, match=r"--target-lang .*: de or fr"):
        load(multilingual).translate("a dog")
    with pytest.raises(SettingError, match="can be de, fr"):
        load(multilingual).translate("a dog", target_lang="en")
    with pytest.raises(SettingError, match="can be de"):
        load(bilingual).translate("a dog", target_lang="fr")
    for model, flags, message in (
        (multilingual, "", "de or fr"),
        (multilingual, "-t fr --encoder-langtok src", "trained with --encoder-langtok tgt"),
        (multilingual, "-t fr --task translation", "drop --task"),
        (bilingual, "-s en -t fr", "no target language fr"),
    ):
        assert message in error_of(generate(prepared, model, flags, check=False))


@pytest.mark.parametrize("search", [{}, {"sampling": True}, {"print_alignment": "hard"}])
def test_each_line_gets_one_answer_and_a_blank_gets_a_blank(multilingual, search):
    hub, line = load(multilingual, target_lang="de"), "a dog sees a cat"
    text = [line, "dog " * 1023, "", " \t", line]
    answers = hub.translate(text, beam=1, max_len_b=9, skip_invalid_size_inputs=True, **search)
    assert list(map(bool, answers)) == [True, False, False, False, True]
    with pytest.raises(InputError, match="sentence 2 has 1,024 tokens"):
        hub.translate(text)
    assert hub.translate([]) == []


def test_a_line_may_be_longer_than_a_training_batch(bilingual):
    assert load(bilingual).translate("dog " * 500, beam=1, max_len_b=3)


def test_the_commands_answer_a_blank_with_a_blank(prepared, bilingual, tmp_path):
    answers = interactive(prepared, bilingual, ["", "a dog", " "], "--buffer-size 3 --batch-size 3")
    assert list(map(bool, answers.texts)) == [False, True, False]
    for language in ("en", "de", "fr"):
        (tmp_path / f"test.{language}").write_text("a dog\n\n")
    flags = f"--trainpref {prepared.parent}/train --testpref test --vocab-size 400 --destdir bin"
    tool(f"prepare -s en -t de,fr {flags}", cwd=tmp_path)
    assert list(map(bool, generate(tmp_path / "bin", bilingual).texts)) == [True, False]


@pytest.mark.parametrize("search", ["auto", "fairseq"])
def test_a_model_that_gives_nan_says_so(prepared, bilingual, tmp_path, search):
    def diverge(state):
        state["model"]["decoder.layers.0.fc1.bias"][0] = float("nan")

    path = edited(bilingual, tmp_path / "nan.pt", diverge)
    with pytest.raises(InputError, match="scores are NaN"):
        load(path, moe_search=search).translate("a dog")
    flags = f"--model-overrides \"{{'moe_search': '{search}'}}\""
    assert "scores are NaN" in error_of(generate(prepared, path, flags, check=False))
