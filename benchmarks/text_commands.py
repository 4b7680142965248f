"""The commands that read raw text, from start to end, on an input and on one ten times larger."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import harness
from fairseq_moe.checkpoints.file import Checkpoint
from fairseq_moe.text.lines import lines_of
from fairseq_moe.text.parallel import ParallelText

COMMAND = "-m fairseq_moe.cli"


def _seconds(arguments: str) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, *shlex.split(arguments)], stdout=subprocess.DEVNULL, check=True)
    return f"{time.perf_counter() - start:.1f}"


def run(model: Path, testpref: str) -> None:
    """`testpref` has multi-way files, of which the model's first direction is translated."""
    pairs = Checkpoint.read(model).card.languages.directions
    source, target = pairs[0]
    paths = {pair[1]: ParallelText.find(testpref, *pair).target for pair in pairs}
    paths[source] = ParallelText.find(testpref, source, target).source
    translate = f"{COMMAND} translate {model} -s {source} -t {target} --input"
    harness.print_header("Command", "The test set", "Ten times it")
    with TemporaryDirectory() as folder:
        Path(folder, "line").write_text(next(lines_of(paths[source])))
        os.environ["NUMBA_CACHE_DIR"] = folder
        rows: dict[str, list[str]] = {
            "first --compile, one line": [_seconds(f"{translate} {folder}/line --compile"), ""],
            "importing torch alone": [_seconds("-c 'import torch'"), ""],
            "translate, one line": [_seconds(f"{translate} {folder}/line"), ""],
            "translate --compile, one line": [_seconds(f"{translate} {folder}/line --compile"), ""],
        }
        for scale in (1, 10):
            prefix = f"{folder}/{scale}"
            for language, path in paths.items():
                Path(f"{prefix}.{language}").write_text("\n".join([*lines_of(path)] * scale))
            commands = {
                "translate": f"{translate} {prefix}.{source}",
                "translate --compile": f"{translate} {prefix}.{source} --compile",
                "translate --compile, int8": f"{translate} {prefix}.{source} --compile --precision int8",
                "evaluate, one direction": f"{COMMAND} evaluate {model} --testpref {prefix} "
                f"--lang-pairs {source}-{target}",
                f"prepare, {len(pairs)} directions": f"{COMMAND} prepare --trainpref {prefix} "
                f"--destdir {prefix} --lang-pairs {','.join(map('-'.join, pairs))}",
            }
            for name, arguments in commands.items():
                rows.setdefault(name, []).append(_seconds(arguments))
    for name, cells in rows.items():
        harness.print_row(name, *cells)
