"""Models that are larger than the memory."""

import pytest
import torch

from fairseq_moe import Translator
from fairseq_moe.checkpoints import loading, on_disk
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.errors import InputError
from fairseq_moe.tools.prune import prune
from tests.support.commands import refusal, tool


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ("fp32", {}),
        ("bf16", {}),
        ("int8", {}),
        ("int8", {"precision": "int8"}),
        ("fp16", {"compile": True}),
    ],
)
def test_experts_that_stay_on_disk_translate_alike(
    prepared, multilingual, tmp_path, monkeypatch, stored, options
):
    tool(f"pack {multilingual} --precision {stored} --output {tmp_path}/model.pt")
    lines = (prepared.parent / "test.en").read_text().splitlines()
    expected = Translator(tmp_path / "model.pt", **options).translate(lines, "en", "de")
    monkeypatch.setattr(loading, "MOST_BYTES", 0)
    monkeypatch.setattr(on_disk, "memory_bytes", int)
    translator = Translator(tmp_path / "model.pt", **options)
    assert translator.translate(lines, "en", "de") == expected
    held = [layer.experts.fc1.weight.numel() for layer in translator.model.moe_layers().values()]
    assert options or not any(held)


def test_a_file_may_be_larger_than_the_memory(tmp_path):
    with (tmp_path / "sparse").open("w+b") as file:
        file.truncate(2 * on_disk.memory_bytes())
        on_disk.mapped(file)[-1] = 7
        assert on_disk.mapped(file)[-1] == 0


def test_raw_text_prunes_as_its_binarised_form_does(prepared, multilingual, tmp_path, monkeypatch):
    tool(
        f"prune {multilingual} --data {prepared} --keep 2 --repair-steps 0 --output {tmp_path}/data.pt"
    )
    monkeypatch.setattr(loading, "MOST_BYTES", 0)
    prune(
        multilingual,
        None,
        2,
        tmp_path / "text.pt",
        validpref=f"{prepared.parent}/valid",
        repair_steps=0,
    )
    torch.testing.assert_close(
        *(Checkpoint.read(tmp_path / n).weights for n in ("data.pt", "text.pt"))
    )
    assert "--validpref" in refusal(f"prune {multilingual} --keep 2 --output", tmp_path / "none.pt")
    flags = f"prune {multilingual} --keep 2 --validpref {prepared.parent}/valid --force --output"
    assert "is an input" in refusal(flags, prepared.parent / "valid.de")


def test_a_huge_file_runs_no_code_either(tmp_path, monkeypatch):
    monkeypatch.setattr(on_disk, "memory_bytes", int)
    torch.save({"model": {}, "cfg": print}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="unsafe"):
        Checkpoint.read(tmp_path / "model.pt")
