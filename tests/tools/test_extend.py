"""`extend`, and fine-tuning a part of a model."""

import shutil

import pytest
import torch
import transformers as hf

from fairseq_moe import Translator
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.plugin import MoETransformerModel
from tests.support.commands import error_of, refusal, tool, train

FINE_TUNE = """--criterion moe_label_smoothed_cross_entropy --disable-validation --save-interval 99
    --valid-subset train"""
CYRILLIC = str.maketrans("abcdefghiklmnoprstuvwz", "абцдефгхиклмнопрстуввз")


@pytest.fixture(scope="module")
def folder(prepared, multilingual, tmp_path_factory):
    """With the model extended to "Russian", which is English in other letters."""
    folder = tmp_path_factory.mktemp("extended")
    for split in ("train", "test"):
        text = shutil.copy(prepared.parent / f"{split}.en", folder / f"{split}.en").read_text()
        (folder / f"{split}.ru").write_text(text.translate(CYRILLIC), encoding="utf-8")
    flags = "--languages ru --trainpref train --vocab-size 200 --output model.pt"
    tool(f"extend {multilingual} {flags}", cwd=folder)
    tool(
        "prepare --model model.pt --lang-pairs en-ru,ru-en --trainpref train --destdir bin",
        cwd=folder,
    )
    return folder


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def test_old_ids_rows_and_translations_stay(folder, multilingual):
    old, new = Checkpoint.read(multilingual), Checkpoint.read(folder / "model.pt")
    before, after = (each.card.dictionaries.target for each in (old, new))
    assert after[: len(before)] == before and after[len(before)] == "__ru__"
    assert len(after) == len(set(after)) > len(before) + 100
    assert all(
        torch.equal(new.weights[key][: len(rows)], rows) for key, rows in old.weights.items()
    )
    found = [
        Translator(each.path).translate(lines(folder / "test.en"), "en", "de", 1)
        for each in (old, new)
    ]
    assert found[0] == found[1]


def test_it_learns_the_language_with_most_weights_frozen(folder, tmp_path):
    flags = (
        f"{FINE_TUNE} --finetune-from-model {folder}/model.pt --lang-pairs en-ru,ru-en --lr 0.01"
    )
    train(
        folder / "bin",
        tmp_path,
        f"{flags} --moe-train-only experts,routers,embeddings --max-update 40",
        "",
    )
    first, *_, last = train(
        folder / "bin", tmp_path, f"{FINE_TUNE} --max-update 160 --reset-optimizer", ""
    ).series()
    path = tmp_path / "checkpoint_last.pt"
    before, after = (Checkpoint.read(each).weights for each in (folder / "model.pt", path))
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert moved == {
        k for k in before if any(p in k for p in (".moe_layer.", "embed_tokens", "output_pro"))
    }
    assert len(torch.load(path)["last_optimizer_state"]["state"]) == len(moved) - 2  # Two are tied.
    assert last < first - 0.5

    translator, russian = Translator(path), lines(folder / "test.ru")
    assert all(
        max(text) > "\u0400" for text in translator.translate(lines(folder / "test.en"), "en", "ru")
    )
    hub = MoETransformerModel.from_pretrained(str(tmp_path), path.name)
    expected = translator.translate(russian, "ru", "en", split=False)
    assert hub.translate(russian, source_lang="ru", target_lang="en") == expected

    changed = train(
        folder / "bin", tmp_path, f"{FINE_TUNE} --moe-train-only routers", "", check=False
    )
    assert "--reset-optimizer" in error_of(changed)
    train(
        folder / "bin",
        tmp_path / "all",
        f"{FINE_TUNE} --finetune-from-model {path} --max-update 1",
        "",
    )
    assert Checkpoint.read(tmp_path / "all/checkpoint_last.pt").settings()["moe_train_only"] is None


def test_a_grown_dictionary_or_a_new_language_names_the_command(folder, multilingual, tmp_path):
    flags = f"{FINE_TUNE} --finetune-from-model {multilingual} --lang-pairs"
    data = shutil.copytree(folder / "bin", tmp_path / "bin")
    for path in list(data.glob("*ru*")):
        shutil.copy(path, data / path.name.replace("ru", "de"))
    for pair in ("en-ru", "en-de"):
        assert "fairseq-moe extend" in error_of(
            train(data, tmp_path, f"{flags} {pair}", "", check=False)
        )
    flags = f"prepare --model {multilingual} -s en -t ru --trainpref {folder}/train --destdir"
    assert "fairseq-moe extend" in refusal(flags, tmp_path / "other")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--languages de", "has de already"),
        ("--languages xx --like yy", "--like yy"),
        ("--languages xx --trainpref nowhere", "nowhere.xx"),
        ("--languages xx --vocab-size 9", "--trainpref"),
    ],
)
def test_refusals(multilingual, tmp_path, flags, cause):
    assert cause in refusal(f"extend {multilingual} {flags} --output", tmp_path / "out.pt")


def test_a_new_language_keeps_its_own_pieces_through_export(prepared, folder, tmp_path):
    flags = "-s en -t de --encoder-normalize-before --decoder-normalize-before --max-update 1"
    train(prepared, tmp_path, f"{flags} --disable-validation")
    flags = f"--languages ru --trainpref {folder}/train --output model.pt"
    tool(f"extend checkpoint_last.pt {flags}", cwd=tmp_path)
    tool("export model.pt --output out", cwd=tmp_path)
    tool("import out --output again.pt", cwd=tmp_path)
    line, cards = (
        lines(folder / "test.ru")[0],
        (Checkpoint.read(tmp_path / n).card for n in ("model.pt", "again.pt")),
    )
    (ids,) = Translator(tmp_path / "model.pt").coders.of("ru", "de")[0].encode([line])
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out/ru")(line).input_ids == [*ids, 2]
    assert len(ids) < len(line) / 2 and len({card.other_tokenisers for card in cards}) == 1
    text = "Zoo " + line
    (ids,) = Translator(tmp_path / "model.pt").coders.of("ru", "de")[0].encode([text])
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out/ru")(text).input_ids == [*ids, 2]
    flags = f"export {tmp_path}/checkpoint_last.pt --force --output"
    assert "would not match" in refusal(flags, tmp_path / "out")


def test_a_new_model_on_its_data_gets_its_tokenisers(folder, tmp_path):
    task = "--task translation_multi_simple_epoch --lang-pairs ru-en --decoder-langtok"
    train(
        folder / "bin", tmp_path, f"{task} --max-update 1 --disable-validation --valid-subset train"
    )
    cards = (
        Checkpoint.read(path).card
        for path in (folder / "model.pt", tmp_path / "checkpoint_last.pt")
    )
    assert len({(card.tokeniser, card.other_tokenisers) for card in cards}) == 1


def test_a_new_tag_starts_from_the_one_that_it_is_like(multilingual, tmp_path):
    tool(f"extend {multilingual} --languages ru --like fr --output more.pt", cwd=tmp_path)
    model = Checkpoint.read(tmp_path / "more.pt")
    rows, symbols = model.weights["decoder.embed_tokens.weight"], model.card.dictionaries.target
    torch.testing.assert_close(rows[-1], (rows[:-1].mean(0) + rows[symbols.index("__fr__")]) / 2)


def test_an_int8_file_stays_one(multilingual, tmp_path):
    tool(f"pack {multilingual} --precision int8 --output small.pt", cwd=tmp_path)
    tool("extend small.pt --languages ru --output more.pt", cwd=tmp_path)
    assert (tmp_path / "more.pt").stat().st_size < 1.05 * (tmp_path / "small.pt").stat().st_size
