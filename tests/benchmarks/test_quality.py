"""The command behind docs/quality.md, on a small corpus from a local server."""

import gzip
import re
import shutil
import sys
from dataclasses import replace
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import torch
import yaml

from benchmarks import quality
from benchmarks.experiment import RECIPES
from benchmarks.multi30k import Corpus
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.cli.grammar import corpus as sentences
from fairseq_moe.cli.paths import CONFIG_DIR
from fairseq_moe.errors import InputError, flag
from tests.support.commands import hydra_train
from tests.support.models import build

SMALL = """+model.encoder_layers=2 +model.decoder_layers=2 +model.encoder_embed_dim=32
    dataset.max_tokens=400 lr_scheduler.warmup_updates=10 common.log_interval=20"""


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Its files are in tmp_path / "published", and served from there."""
    folder = tmp_path / "published"
    folder.mkdir()
    for split, pairs in sentences({"train": 1000, "valid": 10, "test": 30}).items():
        english, german = ("".join(f"{side}\n" for side in sides) for sides in _sides(pairs))
        (folder / f"{split}.en").write_text(english)
        (folder / f"{split}.de").write_text(german)
        (folder / f"{split}.fr.gz").write_bytes(gzip.compress(german.upper().encode()))
        (folder / f"{split}.cs.gz").write_bytes(gzip.compress(german.title().encode()))
    checksums = {path.name: sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        prefixes = {split: split for split in ("train", "valid", "test")}
        yield Corpus(f"http://127.0.0.1:{server.server_port}", prefixes, checksums)
        server.shutdown()


def _sides(pairs):
    return [pair.english for pair in pairs], [pair.german for pair in pairs]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_download_is_checked_and_a_damaged_copy_replaced(corpus, tmp_path):
    corpus.fetch(tmp_path / "copy", None)
    (tmp_path / "copy/test.de").write_text("damaged")
    corpus.fetch(tmp_path / "copy", None)
    assert contents(tmp_path / "copy") == contents(tmp_path / "published")


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("damage", [lambda path: path.write_text("other"), lambda p: p.unlink()])
def test_a_changed_or_missing_file_is_refused_by_name(corpus, tmp_path, local, damage):
    damage(tmp_path / "published/test.de")
    with pytest.raises(InputError, match=r"test\.de"):
        corpus.fetch(tmp_path / "copy", tmp_path / "published" if local else None)
    assert set(contents(tmp_path / "copy")) <= set(corpus.checksums) - {"test.de"}


def test_a_folder_may_name_its_files_differently(corpus, tmp_path):
    published = contents(tmp_path / "published")
    (tmp_path / "published/test.de").rename(tmp_path / "published/2016.de")
    replace(corpus, url="").fetch(tmp_path / "copy", tmp_path)
    assert contents(tmp_path / "copy") == published


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_trains_and_its_parameters_are_counted(name, request, tmp_path):
    multilingual = len(RECIPES[name].pairs) > 1
    data = request.getfixturevalue("multilingual_data" if multilingual else "data")
    pairs = "task.lang_pairs=\\'en-de,en-fr\\'" if multilingual else ""
    hydra_train(data, tmp_path, name, f"{SMALL} {pairs} optimization.max_update=11")
    path = tmp_path / "checkpoint_last.pt"
    checkpoint = Checkpoint.read(path)
    learnt = [w for key, w in checkpoint.weights.items() if key.endswith((".weight", ".bias"))]
    total = sum(map(len, map(torch.flatten, learnt)))
    total -= 2 * checkpoint.weights["encoder.embed_tokens.weight"].numel()  # It is saved thrice.
    idle_experts = len(checkpoint.moe_layers) * (checkpoint.settings()["moe_expert_count"] - 2)
    idle = idle_experts * (2 * 32 * 256 + 32 + 256)
    assert quality.count_parameters(path, data) == (total, total - idle)


@pytest.mark.parametrize("name", RECIPES)
def test_the_baseline_has_the_active_parameters_of_the_moe_model(name):
    settings = yaml.safe_load((CONFIG_DIR / f"{name}.yaml").read_text())["model"]
    arch = settings.pop("_name")
    flags = " ".join(
        flag(key) + f" {value}" * (value is not True) for key, value in settings.items()
    )
    dense = [
        f"--{word.removeprefix('+model.').replace('_', '-')}"
        for word in RECIPES[name].baseline.split()
    ]
    moe, baseline = (
        build(f"{flags} {more}", f"--arch {arch}").model.parameter_counts()[1]
        for more in ("", f"{' '.join(dense)} --moe-freq 0")
    )
    assert moe <= baseline < 1.01 * moe


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_command_from_download_to_scores(name, corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(RECIPES, name, replace(RECIPES[name], corpus=corpus))
    arguments = ["quality", name, "--work-dir", str(tmp_path / "my runs"), *SMALL.split()]

    def scores(*overrides):
        monkeypatch.setattr(sys, "argv", [*arguments, *overrides])
        quality.main()
        return re.findall(r"\| (\w+-\w+) \| ([\d.]+) \| ([\d.]+)", capsys.readouterr().out)

    with pytest.raises(SystemExit, match=r"moe\.log"):  # At once, though the baseline could go on.
        scores(
            "+model.moe_router=expert_choice", "dataset.max_tokens=40000", "checkpoint.no_save=true"
        )
    updates = max(500, 170 * len(RECIPES[name].pairs))
    overrides = [
        f"optimization.max_update={updates}",
        "+model.encoder_moe_freq=1",
        "model.dropout=0",
    ]
    overrides += ["checkpoint.no_epoch_checkpoints=false"]
    first = scores(*overrides)
    assert [row[0] for row in first] == list(map("-".join, RECIPES[name].pairs))
    assert all(float(score) > 10 for row in first for score in row[1:])  # Shuffled, about 1.
    folder = tmp_path / "my runs" / name
    assert not Checkpoint.read(folder / "dense.pt").moe_layers

    # As if it had been killed after an epoch's checkpoint.
    (folder / "moe.pt").unlink()
    latest = max(folder.glob("moe/checkpoint[0-9]*.pt"), key=lambda path: path.stat().st_mtime)
    shutil.copy(latest, folder / "moe/checkpoint_last.pt")
    assert scores(*overrides) == first
    with pytest.raises(SystemExit, match="other settings"):
        scores("optimization.max_update=400")
