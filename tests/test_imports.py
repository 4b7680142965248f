"""Imports point one way."""

import re

from tests.support.commands import ROOT

ORDER = [
    "errors",
    "settings",
    "kernels",
    "moe",
    "search",
    "report",
    "text",
    "checkpoints",
    "compat",
    "plugin",
    "entry",
    "tools",
    "cli",
]
KNOW_FAIRSEQ = {"compat", "plugin", "tools", "cli"}


def test_each_part_imports_only_those_before_it():
    for path in (ROOT / "fairseq_moe").rglob("*.py"):
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        if part == "__init__":
            continue
        for package, other in re.findall(
            r"^\s*(?:from|import) (fairseq\w*)\.?(\w*)", path.read_text(), re.M
        ):
            if package == "fairseq_moe":
                assert ORDER.index(other) <= ORDER.index(part), path
            else:
                assert part in KNOW_FAIRSEQ, path
