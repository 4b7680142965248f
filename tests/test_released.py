"""A checkpoint of each released format, trained on the demo's synthetic corpus. Never rewrite one.

Its release wrote `expected.tsv`, and the losses of the next two updates in `resumed.txt`. `0.1.0-main` was
trained on fairseq's main, and so without positions.
"""

import math
import shutil
from pathlib import Path

import pytest

from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.plugin import MoETransformerModel
from tests.support.commands import run, tool, train

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda f: f.name
)


def expected(folder):
    text = (folder / "expected.tsv").read_text(encoding="utf-8")
    return [line.split("\t") for line in text.splitlines()]


def assert_translates_as_released(folder, model):
    pair = {"source_lang": "en", "target_lang": "de"}
    hub = MoETransformerModel.from_pretrained(str(model.parent), model.name, str(folder), **pair)
    for source, score, translation in expected(folder):
        best = hub.generate(hub.encode(source))[0]
        assert hub.decode(best["tokens"]) == translation
        assert best["score"].item() / math.log(2) == pytest.approx(float(score), abs=1e-4)


def test_it_translates_the_same_before_and_after_a_tool(folder, tmp_path):
    assert_translates_as_released(folder, folder / "model.pt")
    tool(f"average {folder}/model.pt --output {tmp_path}/mean.pt")
    assert_translates_as_released(folder, tmp_path / "mean.pt")


def test_it_resumes_to_the_same_loss(folder, tmp_path):
    """On the sentences of `expected.tsv`."""
    hub = MoETransformerModel.from_pretrained(str(folder), source_lang="en", target_lang="de")
    for language, column in (("en", 0), ("de", 2)):
        lines = (f"{hub.apply_bpe(row[column])}\n" for row in expected(folder))
        (tmp_path / f"text.{language}").write_text("".join(lines), encoding="utf-8")
    dictionary = Path(hub.task.args.source_dict if hub.languages.tags else folder / "dict.en.txt")
    words = [line for line in dictionary.read_text("utf-8").splitlines(True) if line[:2] != "__"]
    (tmp_path / "words").write_text("".join(words), encoding="utf-8")
    flags = "-s en -t de --trainpref text --validpref text --srcdict words --tgtdict words"
    run("preprocess", flags, cwd=tmp_path)

    last = shutil.copy(folder / "model.pt", tmp_path / "checkpoint_last.pt")
    flags = "-s en -t de --reset-dataloader --max-update 252 --criterion moe_label_smoothed_cross_entropy"
    losses = train(tmp_path / "data-bin", tmp_path, flags, model="").series()
    assert losses == pytest.approx(
        [*map(float, (folder / "resumed.txt").read_text().split())], abs=2e-3
    )
    assert Checkpoint.read(last).card.lineage == Checkpoint.read(folder / "model.pt").card.lineage
