"""The README's installation steps, in new environments outside the checkout."""

import re
import subprocess
import sys

import pytest

from tests.commands import MOE, ROOT, TRAINING

pytestmark = pytest.mark.slow

NEW_ENVIRONMENT = {
    "pip": f"{sys.executable} -m venv env && . env/bin/activate && pip install --upgrade pip",
    "uv": f"""{sys.executable} -m venv tools && tools/bin/pip install uv
        PATH=$PWD/tools/bin:$PATH
        uv venv --python {sys.executable} env && . env/bin/activate""",
}
TARGETS = {
    "wheel": ("python -m pip wheel --no-deps ./clone", "fairseq_moe-*.whl"),
    "git": ("", "git+file://$PWD/clone"),
    "editable": ("", "--editable ./clone"),
}


@pytest.mark.parametrize(("tool", "kind"), [("pip", "wheel"), ("uv", "git"), ("pip", "editable")])
def test_install_train_and_translate(data, tmp_path, tool, kind):
    launcher = {"pip": "python -m pip", "uv": "uv pip"}[tool]
    route = re.search(rf'{launcher} install "pip<[\d.]+"', (ROOT / "README.md").read_text())[0]
    build, target = TARGETS[kind]
    flags = " ".join(f"{MOE} {TRAINING}".split())
    script = f"""
        git clone --quiet {ROOT} clone
        {NEW_ENVIRONMENT[tool]}
        {route}
        {build}
        python -m pip install --constraint {ROOT}/constraints.txt {target}
        {"" if kind == "editable" else "mv clone elsewhere"}
        fairseq-train {data} --user-dir "$(fairseq-moe path)" {flags} --max-update 2
        fairseq-hydra-train --config-dir "$(fairseq-moe path --configs)" --config-name tiny \\
            common.user_dir="$(fairseq-moe path)" task.data={data} \\
            optimization.max_update=2 checkpoint.save_dir=recipe
        fairseq-generate {data} --user-dir {ROOT}/user_dir --max-len-b 5 --scoring sacrebleu \\
            --path checkpoints/checkpoint_last.pt:recipe/checkpoint_last.pt
    """
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    assert "BLEU = " in result.stdout.splitlines()[-1]
