"""No tool loses an input, or is stopped by what an earlier failure left."""

import resource
import shutil
from functools import partial

import pytest

from tests.support import faults
from tests.support.commands import tool, train


@pytest.mark.parametrize("command", ["report", "prune --keep 2", "average", "upcycle"])
def test_no_tool_writes_over_a_file_of_its_data(prepared, bilingual, tmp_path, command):
    folder = shutil.copytree(prepared, tmp_path / "bin")
    (tmp_path / "link").symlink_to(folder / "valid.en-de.de.bin")
    for target in (folder / "dict.de.txt", folder / "sentencepiece.bpe.model", tmp_path / "link"):
        before = target.read_bytes()
        result = tool(
            f"{command} {bilingual} --data {folder} --force --output {target}", check=False
        )
        assert "is an input" in result.output and target.read_bytes() == before


def test_a_report_may_replace_an_earlier_one_beside_the_data(data, trained, tmp_path):
    folder = shutil.copytree(data, tmp_path / "bin")
    (folder / "report.json").write_text("old")
    tool(f"report {trained} --data {folder} --json --force --output {folder}/report.json")
    assert "entropy" in (folder / "report.json").read_text()


@pytest.fixture(scope="module")
def exportable(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exportable")
    train(data, folder, "--encoder-normalize-before --decoder-normalize-before --max-update 1")
    return folder / "checkpoint_last.pt"


def test_a_file_of_an_output_folder_may_be_an_input(exportable, tmp_path):
    model = shutil.copy(exportable, tmp_path / "config.json")
    assert "is an input" in tool(f"export {model} --force --output {tmp_path}", check=False).output
    assert model.read_bytes() == exportable.read_bytes()


@pytest.mark.parametrize("command", ["average", "export"])
def test_a_killed_tool_reruns_and_leaves_no_draft(exportable, tmp_path, command):
    flags = (
        f"{command} {exportable} --output {tmp_path / 'file' if command == 'average' else tmp_path}"
    )
    assert tool(flags, check=False, prepare=faults.killed_before_a_rename).code == -9
    assert list(tmp_path.glob(".draft-*"))
    tool(flags)
    assert list(tmp_path.iterdir()) and not list(tmp_path.glob(".draft-*"))


@pytest.mark.parametrize("command", ["average", "export", "report", "prepare"])
def test_a_full_disk_gets_one_sentence(data, exportable, tmp_path, command):
    flags = f"{command} {exportable} --data {data} --output"
    if command == "prepare":
        flags = f"prepare -s en -t de --trainpref {data.parent}/train --destdir"
    full = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (9000, 9000))
    result = tool(f"{flags} {tmp_path}/output", check=False, prepare=full)
    (line,) = result.output.splitlines()
    assert line.startswith(f"error: cannot write {tmp_path}/output: ") and not any(
        tmp_path.iterdir()
    )
