"""The README's installation steps, in new environments outside the checkout."""

import re
import subprocess

import pytest

from tests.support.commands import MOE, ROOT, TRAINING

pytestmark = pytest.mark.slow

NEW_ENVIRONMENT = {
    "pip": "{python} -m venv env && . env/bin/activate && pip install --upgrade pip",
    "uv": """{python} -m venv tools && tools/bin/pip install uv
        PATH=$PWD/tools/bin:$PATH
        uv venv --python {python} env && . env/bin/activate""",
}
PINNED = f"--constraint {ROOT}/constraints.txt"
TARGETS = {
    "wheel": ("python -m pip wheel --no-deps ./clone", "fairseq_moe-*.whl"),
    "git": ("", "git+file://$PWD/clone"),
    "editable": ("", "--editable ./clone"),
}


@pytest.mark.parametrize(
    ("version", "tool", "kind", "versions"),
    [
        ("3.10", "pip", "wheel", "torch==2.6.0 torchaudio==2.6.0"),
        ("3.11", "pip", "editable", PINNED),
        ("3.11", "uv", "git", PINNED),
        ("3.12", "uv", "wheel", ""),
        ("3.13", "pip", "git", ""),
    ],
    ids=lambda value: "pinned" if value == PINNED else value.split(" ")[0] or "newest",
)
def test_install_train_resume_and_translate(data, tmp_path, version, tool, kind, versions):
    python = f"python{version}"
    if subprocess.call(f"{python} --version", shell=True):
        pytest.skip(f"needs {python} on the PATH")
    launcher = {"pip": "python -m pip", "uv": "uv pip"}[tool]
    route = re.search(rf'{launcher} install "pip<[\d.]+"', (ROOT / "README.md").read_text())[0]
    build, target = TARGETS[kind]
    flags = " ".join(f"{MOE} {TRAINING}".split())
    script = f"""
        git clone --quiet {ROOT} clone
        {NEW_ENVIRONMENT[tool].format(python=python)}
        {route}
        {build}
        python -m pip install {versions} {target}
        {"" if kind == "editable" else "mv clone elsewhere"}
        fairseq-train {data} --user-dir "$(fairseq-moe path)" {flags} --max-update 2
        fairseq-train {data} --user-dir "$(fairseq-moe path)" {flags} --max-update 4
        fairseq-hydra-train --config-dir "$(fairseq-moe path --configs)" --config-name tiny \\
            common.user_dir="$(fairseq-moe path)" task.data={data} \\
            optimization.max_update=2 checkpoint.save_dir=recipe
        fairseq-generate {data} --user-dir {ROOT}/user_dir --max-len-b 5 --scoring sacrebleu \\
            --path checkpoints/checkpoint_last.pt:recipe/checkpoint_last.pt
    """
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    assert re.search(r"Loaded checkpoint .* @ 2 updates", result.stdout + result.stderr)
    assert "BLEU = " in result.stdout.splitlines()[-1]
