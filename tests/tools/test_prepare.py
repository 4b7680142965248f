import gzip
import random
import re
from unicodedata import normalize

import pytest
from fairseq.data import Dictionary
from fairseq.data.data_utils import load_indexed_dataset
from sacrebleu import BLEU

from fairseq_moe.cli.grammar import corpus
from fairseq_moe.cli.paths import USER_DIR
from fairseq_moe.plugin import MoETransformerModel
from fairseq_moe.text.pieces import Tokeniser
from tests.support.commands import SMALL, error_of, generate, refusal, run, tool, train

PAIRS = corpus({"train": 60})["train"]
TEXT = {"en": [pair.english for pair in PAIRS], "de": [pair.german for pair in PAIRS]}
TEXT["fr"] = [line.upper() for line in TEXT["de"]]


def write(folder, text=TEXT, save=str.encode, suffix=""):
    folder.mkdir()
    for language, lines in text.items():
        (folder / f"text.{language}{suffix}").write_bytes(save("\n".join(lines) + "\n"))
    prefixes = " ".join(f"--{split}pref {folder}/text" for split in ("train", "valid", "test"))
    return f"prepare --source-lang en --vocab-size 200 {prefixes}"


def prepared(folder, **how):
    tool(f"{write(folder, **how)} --target-lang de --destdir {folder}/bin")
    return {path.name: path.read_bytes() for path in (folder / "bin").iterdir()}


def decoded(folder, name):
    words = Dictionary.load(str(folder / "dict.en.txt"))
    return [
        words.string(ids, "sentencepiece")
        for ids in load_indexed_dataset(str(folder / name), words)
    ]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("clean") / "text")


@pytest.mark.parametrize(
    "how",
    [
        {"save": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")},
        {"save": lambda text: text.replace("\n", "\r").encode()},
        {"save": lambda text: normalize("NFD", text).encode()},
        {"save": lambda text: gzip.compress(text.rstrip("\n").encode()), "suffix": ".gz"},
        {
            "save": lambda text: (
                text.replace(" the ", "\tthe\xa0").replace(" die ", "\rdie\u2028").encode()
            )
        },
    ],
)
def test_files_as_people_save_them_give_the_same_data(tmp_path, clean, how):
    assert prepared(tmp_path / "text", **how) == clean


def test_text_comes_back_and_only_empty_training_pairs_are_dropped(tmp_path):
    text = {"en": [*TEXT["en"], "", "x", "<pad> ½ </s>"], "de": [*TEXT["de"], "y", " ", "ﬁ"]}
    output = tool(
        f"{write(tmp_path / 'text', text)} --target-lang de --destdir {tmp_path}/bin"
    ).output
    assert "train.en-de: 61 pairs, after dropping 2" in output
    assert decoded(tmp_path / "bin", "test.en-de.en") == text["en"]
    assert decoded(tmp_path / "bin", "train.en-de.de") == [*TEXT["de"], "ﬁ"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"text": TEXT | {"de": TEXT["de"][1:]}}, r"text.en has 60 lines, but \S+text.de has 59"),
        (
            {"save": lambda text: b"ok\n" + text.encode("utf-16")},
            r"line 2 of \S+text.en is not UTF-8",
        ),
        ({"save": lambda text: text.encode("utf-16-le")}, r"line 1 of \S+text.en is not UTF-8"),
        ({"save": lambda text: text.encode("utf-16-be")}, r"line 1 of \S+text.en is not UTF-8"),
        ({"save": lambda text: gzip.compress(text.encode())[:90], "suffix": ".gz"}, "truncated"),
        ({"text": {"en": TEXT["en"]}}, r"text.de.gz exists"),
        ({"text": TEXT | {"en-de.en": TEXT["fr"]}}, "parts of two corpora"),
        ({"text": {"en": [""], "de": [""]}}, "no pair"),
    ],
)
def test_bad_text_is_refused(tmp_path, how, message):
    flags = f"{write(tmp_path / 'text', **how)} --target-lang de --destdir"
    assert re.search(message, refusal(flags, tmp_path / "bin"))


def printed_commands(folder, flags, destdir="bin"):
    """By name. Training is made small."""
    output = tool(f"{flags} --destdir {destdir}", cwd=folder).output
    output = output.replace("\\\n", "").replace('"$(fairseq-moe path)"', str(USER_DIR))
    commands = {w.split()[0]: w for w in re.findall(r"^  fairseq-moe (.*)", output, re.M)}
    for words in re.findall(r"fairseq-train (.*)", output):
        commands["train"] = f"{words} {SMALL} --num-workers 0 --no-epoch-checkpoints"
    return commands


QUICK = "--warmup-updates 5 --lr 0.02 --max-epoch 40 --validate-interval 40 --save-interval 40"


@pytest.mark.parametrize("targets", ["de", "de,fr", "zh"])
def test_the_printed_commands_and_the_hub_give_the_score_of_sacrebleu(tmp_path, targets):
    """The test set has characters that training has not seen."""
    target = targets[:2]
    chinese = [
        re.sub(r"\S+ ?", lambda w: chr(0x4E00 + sum(w[0].strip().encode())), s) for s in TEXT["de"]
    ]
    text = TEXT | {"zh": chinese}
    test = {language: [f"{line} 🙂Ω" for line in lines[:19]] for language, lines in text.items()}
    write(tmp_path / "test", test)
    flags = f"{write(tmp_path / 'text', text)} --testpref test/text --target-lang {targets}"
    commands = printed_commands(tmp_path, flags)
    run("train", f"{commands['train']} {QUICK}", cwd=tmp_path)
    tool(commands["pack"], cwd=tmp_path)
    words = "zh" if target == "zh" else "13a"
    scoring = f"--remove-bpe sentencepiece --scoring sacrebleu --sacrebleu-tokenizer {words}"
    flags = f"-s en -t {target} --max-len-b 200 {scoring}"
    result = generate(tmp_path / "bin", tmp_path / "bin/checkpoints/model.pt", flags)
    assert result.rows("S")[0][0].endswith(test["en"][0])
    assert [line for (line,) in result.rows("T")] == test[target]

    hub = MoETransformerModel.from_pretrained(f"{tmp_path}/bin/checkpoints", "checkpoint_last.pt")
    score = BLEU(trg_lang=target).corpus_score(
        hub.translate(test["en"], target_lang=target), [test[target]]
    )
    assert score.score > 1 and result.output.endswith(f"{score}\n")
    assert re.search(
        rf"en-{target} +{score.score:.2f} ", tool(commands["evaluate"], cwd=tmp_path).output
    )
    assert (
        tool(commands["translate"], cwd=tmp_path, stdin=test["en"][0]).output
        == f"{result.texts[0]}\n"
    )


def test_a_long_validation_line_is_known_before_training(tmp_path):
    write(tmp_path / "long", {language: ["a dog", "x " * 1200] for language in ("en", "de")})
    flags = (
        f"{write(tmp_path / 'text')} --validpref long/text --testpref long/text --target-lang de"
    )
    commands = printed_commands(tmp_path, flags)
    for limits, fix in (
        ("", "sentence 2 of the valid set"),
        ("--max-source-positions 9999 --max-target-positions 9999", "--max-tokens-valid"),
    ):
        result = train(tmp_path / "bin", tmp_path, limits, check=False)
        assert fix in error_of(result) and "begin training" not in result.output
    run("train", f"{commands['train']} --max-update 1", cwd=tmp_path)
    model = tmp_path / "bin/checkpoints/checkpoint_best.pt"
    assert len(generate(tmp_path / "bin", model, "--max-len-b 2").translations) == 2


def test_force_leaves_no_old_data_beside_a_new_dictionary(tmp_path):
    flags = write(tmp_path / "text")
    tool(f"{flags} --target-lang de --destdir {tmp_path}/bin")
    (tmp_path / "bin/notes").write_text("mine")
    tool(f"{flags} --target-lang de fr --force --destdir {tmp_path}/bin")
    before = {path: path.read_bytes() for path in (tmp_path / "bin").iterdir()}
    result = tool(f"{flags} --target-lang de --force --destdir {tmp_path}/bin", check=False)
    assert "would not match the new files" in result.output
    assert {path: path.read_bytes() for path in (tmp_path / "bin").iterdir()} == before
    assert before[tmp_path / "bin/notes"] == b"mine"


def test_any_directions_from_files_of_both_kinds(tmp_path):
    text = {"eng_Latn": TEXT["en"], "de": TEXT["de"]}
    text |= {"de-pt-BR.de": TEXT["de"][:30], "de-pt-BR.pt-BR": TEXT["fr"][:30]}
    flags = write(tmp_path / "text", text).replace("--source-lang en", "")
    commands = printed_commands(
        tmp_path, f"{flags} --lang-pairs eng_Latn-de,de-eng_Latn,pt_BR-de,de-pt_BR"
    )
    run("train", f"{commands['train']} {QUICK}", cwd=tmp_path)
    tool(commands["pack"], cwd=tmp_path)
    (scores,) = tool(f"{commands['evaluate']} --json", cwd=tmp_path).json["models"]
    assert len(scores["directions"]) == 4
    assert all(row["chrF++"] > 15 for row in scores["directions"].values())
    assert tool(
        "translate bin/checkpoints/model.pt -t pt-BR", cwd=tmp_path, stdin=TEXT["de"][0]
    ).output.isupper()
    again = printed_commands(tmp_path, f"{flags} --force --lang-pairs eng_Latn-de,pt_BR-de")
    assert "--save-dir bin/checkpoints-2 " in again["train"]


def test_a_small_language_is_not_drowned(tmp_path):
    rng = random.Random(0)

    def language(letters, count):
        words = ["".join(rng.choices(letters, k=6)) for _ in range(100)]
        return [" ".join(rng.choices(words, k=10)) for _ in range(count)]

    large, small = language("abcdefgh", 5000), language("αβγδεζηθ", 50)
    text = {"en-de.en": large, "en-de.de": large, "en-el.en": large[:50], "en-el.el": small}
    tool(f"{write(tmp_path / 'text', text)} -t de,el --vocab-size 600 --destdir {tmp_path}/bin")
    tokeniser = Tokeniser.of_folder(tmp_path / "bin")
    assert sum(map(len, tokeniser.encode(small))) < 2 * 10 * len(small)


def test_new_text_for_a_model_with_the_commands_that_go_on_from_it(
    prepared, multilingual, tmp_path
):
    prefixes = " ".join(f"--{split}pref {prepared.parent}/{split}" for split in ("train", "valid"))
    flags = f"prepare -s en -t fr {prefixes} --model {multilingual}"
    commands = printed_commands(tmp_path, flags)
    for name in ("train.en-fr.fr.bin", "valid.en-fr.en.idx", "sentencepiece.bpe.model"):
        assert (tmp_path / "bin" / name).read_bytes() == (prepared / name).read_bytes()
    assert "--arch" not in commands["train"]
    result = run("train", f"{commands['train']} --max-update 2 --log-format json", cwd=tmp_path)
    assert float(result.logs("valid")[0]["valid_loss"]) < 6
    tool(commands["pack"], cwd=tmp_path)
    assert "en-fr" in tool(commands["evaluate"], cwd=tmp_path).output
    for other, message in (
        ("-t cs", "it has de, en, fr"),
        ("--vocab-size 99", "drop --vocab-size"),
    ):
        assert message in refusal(f"{flags} {other} --destdir", tmp_path / "other")
    testing = f"prepare -s en -t de --testpref {prepared.parent}/test --model {multilingual}"
    assert "no target language en" in refusal(
        f"{testing} -s de -t en --destdir", tmp_path / "other"
    )
    assert printed_commands(tmp_path, testing, "test").keys() == {"evaluate", "translate"}
    assert len(generate(tmp_path / "test", multilingual, "-t de").texts) == 21
