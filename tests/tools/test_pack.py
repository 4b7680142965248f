import shutil
from pathlib import Path

import pytest
import torch

from fairseq_moe import Translator
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import InputError
from fairseq_moe.plugin import MoETransformerModel
from fairseq_moe.text.pieces import PIECES_FILE, Tokeniser
from tests.support.commands import (
    STOCK,
    USER_DIR,
    generate,
    interactive,
    refusal,
    run,
    tool,
    train,
)
from tests.support.models import as_of_0_1_0, edited


def packed(source, folder, flags=""):
    tool(f"pack {source} --output {folder}/packed.pt --force {flags}")
    return folder / "packed.pt"


def test_it_translates_as_before_and_tells_no_path(prepared, multilingual, tmp_path):
    def name_the_pieces(state):
        path = f"{prepared}/sentencepiece.bpe.model"
        state["cfg"]["bpe"] = {"_name": "sentencepiece", "sentencepiece_model": path}

    model = packed(edited(multilingual, tmp_path / "named.pt", name_the_pieces), tmp_path)
    assert model.stat().st_size < multilingual.stat().st_size / 2
    assert str(prepared.parent).encode() in multilingual.read_bytes()
    for private in (prepared.parents[1], USER_DIR.parent):
        assert str(private).encode() not in model.read_bytes()
    before, after = (generate(prepared, path, "-t fr") for path in (multilingual, model))
    assert after.rows("H") == before.rows("H")


@pytest.mark.parametrize(
    ("precision", "bytes_each", "error"), [("bf16", 2, 2**-8), ("int8", 1, 1 / 254)]
)
def test_narrow_matrices_are_small_and_close(bilingual, tmp_path, precision, bytes_each, error):
    whole = packed(bilingual, tmp_path).stat().st_size
    model = packed(bilingual, tmp_path, f"--precision {precision}")
    weights, exact = Checkpoint.read(model).weights, Checkpoint.read(bilingual).weights
    for key, tensor in exact.items():
        stays = tensor.dim() < 2 or "router" in key or key.endswith("bias")
        margin = 0 if stays else 1.001 * error * tensor.abs().amax(-1, keepdim=True)
        assert ((weights[key] - tensor).abs() <= margin).all(), key
    saving = (4 - bytes_each) * Translator(model).parameter_counts[0]
    assert whole - model.stat().st_size == pytest.approx(saving, rel=0.2)
    again = packed(model, tmp_path / "again")
    assert again.stat().st_size == pytest.approx(model.stat().st_size, rel=0.01)
    assert torch.load(again, weights_only=True)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_every_command_opens_it(prepared, bilingual, tmp_path, precision):
    model = packed(bilingual, tmp_path, f"--precision {precision}")
    lines = (prepared.parent / "test.en").read_text().splitlines()
    expected = Translator(model).translate(lines)
    assert generate(prepared, model, "--max-len-b 200").texts == expected
    assert interactive(tmp_path, model, lines, "--max-len-b 200").texts == expected
    assert (
        MoETransformerModel.from_pretrained(str(tmp_path), model.name).translate(lines) == expected
    )
    assert (
        "loss"
        in run("validate", f"{prepared} --user-dir {USER_DIR} --path {model} --batch-size 9").output
    )
    tuned = train(prepared, tmp_path, f"--finetune-from-model {model} --max-update 1 -s en -t de")
    assert tuned.series()[0] < 6
    for index, command in enumerate(
        (
            f"average {model} {bilingual}",
            f"prune {model} --keep 3 --repair-steps 2",
            f"report {model}",
            f"pack {model}",
        )
    ):
        tool(f"{command} --data {prepared} --output {tmp_path}/{index}")


def test_it_upgrades_a_checkpoint_of_0_1_0(prepared, other_prepared, bilingual, tmp_path):
    def moved(state):
        as_of_0_1_0(state)
        state["cfg"]["task"]["data"] = "gone"

    old = edited(bilingual, tmp_path / "old.pt", moved)
    with pytest.raises(InputError, match="pack --data"):
        Translator(old)
    assert "give --data" in refusal(f"pack {old} --output", tmp_path / "new.pt")
    assert "not the model's" in refusal(
        f"pack {bilingual} --data {other_prepared} --output", tmp_path / "new.pt"
    )
    mixed = shutil.copytree(prepared, tmp_path / "mixed")
    (mixed / PIECES_FILE).write_bytes(Tokeniser.learn(iter(["the dog sleeps"]), 40).model)
    assert f"{PIECES_FILE} of {mixed} lacks" in refusal(
        f"pack {old} --data {mixed} --output", tmp_path / "new.pt"
    )
    new, line = packed(old, tmp_path, f"--data {prepared}"), "the dog sleeps"
    assert Translator(new).translate(line) == Translator(bilingual).translate(line)


def test_a_stock_transformer_becomes_a_model_with_no_experts(prepared, tmp_path):
    train(prepared, tmp_path, "--max-update 20 -s en -t de --disable-validation", STOCK)
    stock = Path(tmp_path, "checkpoint_last.pt")
    before, after = (
        generate(prepared, path, "-s en -t de") for path in (stock, packed(stock, tmp_path))
    )
    assert before.translations == after.translations


@pytest.mark.parametrize("flags", ["", "--precision int8"])
def test_a_shared_embedding_is_stored_once_though_a_gpu_saves_copies(bilingual, tmp_path, flags):
    def copy_each(state):
        state["model"] = {key: tensor.clone() for key, tensor in state["model"].items()}

    copies = edited(bilingual, tmp_path / "copies.pt", copy_each)
    sizes = [packed(source, tmp_path, flags).stat().st_size for source in (bilingual, copies)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)
