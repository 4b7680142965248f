import random

import pytest

from fairseq_moe.errors import SettingError
from fairseq_moe.text.codes import join_sentences, split_sentences
from fairseq_moe.text.languages import parse_pairs
from fairseq_moe.text.scoring import sacrebleu_tokeniser


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("eng_Latn", ["Dr. Smith is 1.8 m tall.", "Really?", "Yes. 🙂"]),
        ("deu_Latn", ["Er kam am 3. Mai.", "Dann ging er."]),
        ("zho_Hans", ["你好。", "我很好。"]),
        (
            "en",
            [
                '"A dog runs.',
                'A cat sleeps."',
                '"Stop!" she said.',
                "(It rains.",
                "It pours.)",
                "Go.",
            ],
        ),
        ("en", ['It is 5" long.', "That isn't much.", 'Mine is 6" long.']),
        ("de", ["„Er rennt.", "Sie schläft.“", "Dann regnet es."]),
        ("fr", ["« Il court.", "Elle dort. »", "« Il pleut. »"]),
        ("ja", ["「走る。", "寝る。」", "「雨だ。」"]),
        ("source", ["... It runs.", "It stops."]),
    ],
)
def test_splitting_follows_the_language(language, sentences):
    line = join_sentences(sentences, language)
    assert split_sentences(line, language) == sentences


def test_splitting_loses_nothing():
    rng, marks = random.Random(0), [*"aB1 .!?。\"'«»()[…🙂", ". ", " Dr. "]
    for _ in range(500):
        line = "".join(rng.choices(marks, k=rng.randint(0, 40)))
        parts = split_sentences(line, rng.choice(["en", "de", "ja", "el", "x"]))
        assert "".join(parts).replace(" ", "") == line.replace(" ", "")


def test_each_language_gets_its_tokeniser():
    codes = "zh", "zho_Hant", "yue_Hant", "zh_CN", "tha_Thai", "khm_Khmr", "pt_BR", "x"
    assert list(map(sacrebleu_tokeniser, codes)) == [*["zh"] * 4, "char", "char", "13a", "13a"]


def test_pairs():
    assert parse_pairs(["a-b, eng_Latn-b", "a-b"]) == [("a", "b"), ("eng_Latn", "b")]
    with pytest.raises(SettingError, match="en-pt_BR"):
        parse_pairs(["en-pt-BR"])
    with pytest.raises(SettingError, match="is no language"):
        parse_pairs(["en-../x"])
