"""Opening a checkpoint runs nothing from it."""

import re
import subprocess
import sys
from pathlib import Path

import fairseq
import pytest
import torch
from fairseq import checkpoint_utils, utils

from fairseq_moe.compat import literals
from fairseq_moe.errors import InputError, SettingError
from fairseq_moe.plugin import MoETransformerModel
from tests.support.commands import USER_DIR, error_of, run
from tests.support.models import edited


@pytest.mark.parametrize("reader", ["load_checkpoint_to_cpu", "load_ema_from_checkpoint"])
def test_a_checkpoint_cannot_name_a_function(trained, tmp_path, reader):
    path = edited(trained, tmp_path / "bad.pt", lambda state: state.update(x=print))
    with pytest.raises(InputError, match="unsafe to load"):
        getattr(checkpoint_utils, reader)(str(path))


@pytest.mark.parametrize("setting", ["left_pad_source", "another architecture"])
def test_a_setting_is_not_run(prepared, multilingual, tmp_path, setting):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"

    def plant(state):
        if setting == "left_pad_source":
            state["cfg"]["task"].left_pad_source = code
        else:
            vars(state["cfg"]["model"]).update(_name="fconv", encoder_layers=code)
            del state["cfg"]["model"].moe_router

    edited(multilingual, tmp_path / "model.pt", plant)
    with pytest.raises(SettingError, match="is code"):
        MoETransformerModel.from_pretrained(str(tmp_path), data_name_or_path=str(prepared))
    flags = f"{prepared} --user-dir {USER_DIR} --path {tmp_path}/model.pt --max-tokens 400"
    flags += " --task translation_multi_simple_epoch"
    assert "is code" in error_of(run("validate", flags, check=False))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "value", ["${env:HOME}", ["x/${oc.env:HOME}"], "${task.data}{env:HOME}", r"'\x24{env:HOME}'"]
)
def test_a_setting_cannot_read_the_environment(trained, tmp_path, value):
    path = edited(trained, tmp_path / "bad.pt", lambda state: state["cfg"]["task"].update(x=value))
    with pytest.raises(InputError, match="unsafe to load"):
        checkpoint_utils.load_checkpoint_to_cpu(str(path))


def test_a_saved_user_dir_is_not_imported(bilingual, tmp_path):
    (tmp_path / "planted").mkdir()
    (tmp_path / "planted/__init__.py").write_text("")

    def plant(state):
        state["cfg"]["common"]["user_dir"] = state["cfg"]["model"].user_dir = f"{tmp_path}/planted"

    edited(bilingual, tmp_path / "model.pt", plant)
    assert MoETransformerModel.from_pretrained(str(tmp_path)).translate("a dog")
    assert "planted" not in sys.modules


def test_literals_still_parse():
    assert (utils.eval_bool("True"), utils.eval_bool(" 0")) == (True, False)
    assert utils.eval_str_list("0.9, 1 - 2e-2") == [0.9, 0.98]
    assert utils.eval_str_dict('{"main": (None, "tgt")}') == {"main": (None, "tgt")}
    assert literals.literal("[(512, 3)] * 2 + [(8, -1)]") == [(512, 3), (512, 3), (8, -1)]


def test_no_module_of_fairseq_keeps_pythons_eval():
    root = Path(fairseq.__file__).parent
    callers = [
        ".".join(("fairseq", *path.relative_to(root).with_suffix("").parts))
        for path in root.rglob("*.py")
        if "examples" not in path.parts and re.search(r"(?<![.\w])eval\(", path.read_text("utf-8"))
    ]
    assert "fairseq.optim.adam" in callers
    assert [name for name in callers if sys.modules[name].eval is not literals.literal] == []


def test_a_script_with_no_user_dir_can_load_a_checkpoint(trained, tmp_path):
    """As fairseq's average_checkpoints.py does."""
    code = "import sys, torch, fairseq; torch.save(torch.load(sys.argv[1]), sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, trained, tmp_path / "copy.pt"], check=True)
    assert torch.load(tmp_path / "copy.pt")["task_state"] == torch.load(trained)["task_state"]
