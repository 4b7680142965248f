import os
import sys

if "gpu" not in sys.argv:  # Only `-m gpu` may see one, and torch reads this once.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch

from fairseq_moe.cli.grammar import corpus, write_corpus
from tests.support.commands import run, tool, train


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A small binarised corpus. The text files lie beside it."""
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(corpus({"train": 1500, "valid": 24, "test": 40}), folder)
    flags = "-s en -t de --joined-dictionary --trainpref train --validpref valid --testpref test"
    run("preprocess", f"{flags} --destdir bin", cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="session")
def multilingual_data(tmp_path_factory):
    """German, with "French" as German in capitals and "Czech" as English spelt backwards."""
    folder = tmp_path_factory.mktemp("multilingual")
    splits = corpus({"train": 400, "valid": 12, "test": 40})
    spell = {
        "en": lambda pair: pair.english,
        "de": lambda pair: pair.german.lower(),
        "fr": lambda pair: pair.german.upper(),
        "cs": lambda pair: pair.english[::-1],
    }
    words = set()
    for split, pairs in splits.items():
        for language, sentence in spell.items():
            text = "\n".join(map(sentence, pairs)) + "\n"
            (folder / f"{split}.{language}").write_text(text, encoding="utf-8")
            words.update(text.split())
    (folder / "dict.txt").write_text(
        "".join(f"{word} 1\n" for word in sorted(words)), encoding="utf-8"
    )
    flags = "-s en --srcdict dict.txt --tgtdict dict.txt"
    flags += " --trainpref train --validpref valid --testpref test"
    for language in ("de", "fr", "cs"):
        run("preprocess", f"{flags} -t {language} --destdir bin", cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """The checkpoint of a model that has learnt a little, saved with --eval-bleu meters."""
    folder = tmp_path_factory.mktemp("trained")
    flags = """--max-update 150 --dropout 0 --label-smoothing 0.1 --eval-bleu --validate-interval 9
        --save-interval 9 --eval-bleu-args '{"beam": 2, "max_len_b": 30}'"""
    result = train(data, folder, flags)
    assert float(result.logs("valid")[-1]["valid_bleu"]) > 1
    return folder / "checkpoint_last.pt"


def prepare_corpus(folder, seed):
    """`prepare` on German, and on "French", which is German in capitals. The text lies beside it."""
    splits = corpus({"train": 1500, "valid": 16, "test": 21}, seed)
    write_corpus(splits, folder)
    for split in splits:
        (folder / f"{split}.fr").write_text((folder / f"{split}.de").read_text().upper())
    prefixes = " ".join(f"--{split}pref {split}" for split in splits)
    tool(f"prepare -s en -t de,fr {prefixes} --vocab-size 400 --destdir bin", cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    return prepare_corpus(tmp_path_factory.mktemp("prepared"), 1)


@pytest.fixture(scope="session")
def other_prepared(tmp_path_factory, prepared):
    """Another corpus, whose dictionary has the same size."""
    folder = prepare_corpus(tmp_path_factory.mktemp("other"), 2)
    ours, theirs = ((each / "dict.en.txt").read_text().splitlines() for each in (prepared, folder))
    assert len(ours) == len(theirs) and ours != theirs
    return folder


LEARN = "--max-update 150 --dropout 0 --disable-validation --save-interval 9"


@pytest.fixture(scope="session")
def bilingual(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bilingual")
    train(prepared, folder, f"{LEARN} -s en -t de --moe-route-by sentence --moe-eom 0.1")
    return folder / "checkpoint_last.pt"


@pytest.fixture(scope="session")
def multilingual(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-targets")
    task = "--task translation_multi_simple_epoch --lang-pairs en-de,en-fr"
    train(prepared, folder, f"{LEARN} {task} --encoder-langtok tgt --decoder-langtok")
    return folder / "checkpoint_last.pt"
