"""Imports point one way, as docs/architecture.md says."""

import ast
import re

from tests.support.commands import ROOT

PACKAGE = ROOT / "fairseq_moe"
# Each may import those before it.
PARTS = [
    "errors",
    "settings",
    "kernels",
    "parallel",
    "moe",
    "transformer",
    "flags",
    "text",
    "search",
    "report",
    "checkpoints",
    "translator",
]
FAIRSEQ_PARTS = ["compat", "plugin", "entry", "tools", "cli"]
ORDER = PARTS + FAIRSEQ_PARTS
FAIRSEQ = {"fairseq", "fairseq_cli", "hydra", "omegaconf"}


def imports():
    """Each file's part, and a module that it imports anywhere, also by a string."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        text = path.read_text()
        names = re.findall(r'(?:import_module|__import__)\(f?"([\w.]+)', text)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, path
                names += [f"{node.module}.{alias.name}" for alias in node.names]
        yield from ((path, part, name.split(".")) for name in names if part != "__init__")


def test_each_part_imports_only_those_before_it():
    for path, part, (package, *rest) in imports():
        if package == "fairseq_moe":
            assert ORDER.index(rest[0]) <= ORDER.index(part), path


def test_only_the_last_parts_know_fairseq():
    assert {part for _, part, (package, *_) in imports() if package in FAIRSEQ} <= {*FAIRSEQ_PARTS}


def test_the_product_uses_no_mock_and_swaps_no_class():
    assert not [path for path, _, (package, *_) in imports() if package == "unittest"]
    assert not [path for path in PACKAGE.rglob("*.py") if "__class__ =" in path.read_text()]


def test_the_manual_lists_the_parts_in_this_order():
    rows = re.findall(
        r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs/architecture.md").read_text(), re.M
    )
    assert rows == ORDER
