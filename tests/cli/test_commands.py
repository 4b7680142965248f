import re
import subprocess
import sys

import pytest

from fairseq_moe.cli.demo import SIZES
from fairseq_moe.cli.grammar import corpus
from tests.support.commands import BIN, MOE, ROOT, TRAINING, USER_DIR


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout.strip()


def test_help_does_not_import_torch():
    code = "import sys, fairseq_moe.cli.main as m; m.build_parser(); print('torch' in sys.modules)"
    assert output_of(sys.executable, "-c", code) == "False"


def test_the_installed_command_trains_from_another_folder(data, tmp_path):
    folder = output_of(BIN / "fairseq-moe", "path", cwd=tmp_path)
    flags = f"{data} --user-dir {folder} {MOE} {TRAINING} --max-update 1".split()
    assert "moe_gate_loss" in output_of(BIN / "fairseq-train", *flags, cwd=tmp_path)
    assert output_of(BIN / "fairseq-moe", "path", "--configs") == str(ROOT / "configs")


def test_both_user_dirs_and_an_import_register_the_plugin_once(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")  # Else DeepSpeed, if installed, warns on stdout.
    code = f"""
from argparse import Namespace
from fairseq import models, utils
import fairseq_moe.plugin
from fairseq_moe.cli.paths import USER_DIR
for folder in (str(USER_DIR), {str(USER_DIR)!r}):
    utils.import_user_module(Namespace(user_dir=folder))
print(models.ARCH_MODEL_INV_REGISTRY["moe_transformer"].count("moe_transformer_tiny"))
"""
    assert output_of(sys.executable, "-c", code, cwd=tmp_path) == "1"


def test_the_demo_tests_on_unseen_sentences_with_verb_final_clauses():
    splits = corpus(SIZES)
    assert not {pair.english for pair in splits["test"]} & {
        pair.english for pair in splits["train"]
    }
    followed = [
        pair.german for pair in splits["train"] if re.search("because.* follows", pair.english)
    ]
    assert followed
    assert all(
        re.search(r", weil .* (dem|der|einem|einer) .* folgt$", german) for german in followed
    )


def test_the_demo_does_not_write_into_an_existing_folder(tmp_path):
    command = [BIN / "fairseq-moe", "demo", "--output", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "new folder" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_demo_reaches_90_bleu_without_an_environment(tmp_path):
    output = output_of(BIN / "fairseq-moe", "demo", cwd=tmp_path, env={})
    assert float(output.splitlines()[-1].removeprefix("BLEU = ")) >= 90
    assert re.findall(r"^\$ fairseq-(?:moe )?(\w+)", output, re.M) == [
        "prepare",
        "train",
        "pack",
        "translate",
    ]
