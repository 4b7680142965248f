"""`fairseq-generate` on an MoE model, beside stock fairseq on its dense twin."""

import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import harness, training
from fairseq_moe.cli.paths import USER_DIR


class Case(NamedTuple):
    size: str = "tiny"
    experts: int = 8
    length: int = 15
    beam: int = 5
    batch: int = 64
    sentences: int = 128
    words: int = 8000

    def __str__(self) -> str:
        """It names what differs from the default."""
        parts = {
            "batch": "single sentences" if self.batch == 1 else f"batch {self.batch}",
            "experts": f"{self.experts} experts",
            "length": f"length {self.length}",
            "beam": f"beam {self.beam}",
            "words": f"{self.words // 1000}k words",
        }
        named = (parts[key] for key in parts if getattr(self, key) != self._field_defaults[key])
        return ", ".join((self.size, *named))


class Models(NamedTuple):
    data: Path
    moe: Path
    dense: Path
    subset: str = "test"


CASES = [
    Case(sentences=512),
    Case(experts=64, sentences=512),
    Case(batch=1, sentences=60),
    Case(beam=1, batch=128, sentences=1024),
    Case(length=100, batch=16, sentences=48),
    Case("base", batch=16, sentences=80),
    Case("base", beam=1, batch=1, sentences=25),
]
OVERRIDES = {
    "ours": {},
    "ours, compiled": {"moe_compile": True},
    "ours, compiled, int8": {"moe_compile": True, "moe_precision": "int8"},
}
RESULT = re.compile(r"\(([\d.]+) sentences/s.*BLEU4 = ([\d.]+)", re.S)


def generate(flags: str, folder: str, as_program: bool = False) -> tuple[float, ...]:
    """Sentences a second, and BLEU."""
    flags += " --num-workers 0 --remove-bpe --required-batch-size-multiple 1"
    if as_program:
        command = [sys.executable, "-m", "fairseq_cli.generate", "--user-dir", str(USER_DIR)]
        output = subprocess.check_output(
            [*command, *shlex.split(flags)], stderr=subprocess.STDOUT, text=True
        )
    else:
        log = Path(folder, "generate.log")
        harness.in_new_process(harness.fairseq, "generate", flags, log)
        output = log.read_text()
    return tuple(map(float, RESULT.findall(output)[-1]))


@cache
def random_model(root: Path, size: str, flags: str) -> Path:
    folder = root / str(len(list(root.iterdir())))
    harness.in_new_process(
        harness.fairseq,
        "train",
        f"""{root} {flags} {harness.size_flags(size)} --optimizer sgd --lr 1e-9 --max-tokens 200
        --max-update 1 --save-dir {folder} --no-epoch-checkpoints --no-save-optimizer-state
        --valid-subset train --disable-validation --num-workers 0 --distributed-world-size 1
        --encoder-normalize-before --decoder-normalize-before""",
    )
    return folder / "checkpoint_last.pt"


def random_models(root: Path, case: Case) -> Models:
    """Untrained, and a test set for this case."""
    data = root / str(case.words)
    if not data.exists():
        data.mkdir()
        harness.write_corpus(data, case.words, 15, 100)
    harness.write_corpus(data, case.words, case.length, case.sentences, "test")
    kinds = training.OURS.format(case.experts), training.SYSTEMS["stock dense"]
    return Models(data, *(random_model(data, case.size, flags) for flags in kinds))


def print_speeds(models: Models, case: Case, systems: Iterable[str], flags: str = "") -> None:
    """Untrained models, made to write sentences of one length. `systems` name `OVERRIDES`."""
    flags += f""" {models.data} --beam {case.beam} --batch-size {case.batch}
        --min-len {case.length} --max-len-b {case.length} --path"""
    stock = generate(f"{flags} {models.dense}", str(models.data))[0]
    speeds = (
        generate(f'{flags} {models.moe} --model-overrides "{OVERRIDES[name]}"', str(models.data))[0]
        for name in systems
    )
    cells = (f"{speed:.1f} ({speed / stock:.2f}x)" for speed in speeds)
    harness.print_row(str(case), f"{stock:.1f}", *cells)


def run() -> None:
    harness.print_header("Case", "stock dense", *OVERRIDES)
    with TemporaryDirectory() as folder:
        for case in CASES:
            print_speeds(random_models(Path(folder), case), case, OVERRIDES)


def trained_models(run: Path, folder: Path) -> Models:
    """A tiny English to German model and its dense twin, from `run`, and their validation set."""
    data = shutil.copytree(run / "data-bin", folder / "data")
    # An update too small to change a weight turns the dense twin into a stock checkpoint.
    stock = f"""{training.SYSTEMS["stock dense"]} --share-all-embeddings
        --finetune-from-model {shlex.quote(str(run.resolve() / "dense.pt"))}"""
    return Models(data, run / "moe.pt", random_model(data, "tiny", stock), "valid")


def run_trained(models: Models) -> None:
    harness.print_header("System", "Sentences/s", "vs stock dense", "Whole command, s", "BLEU")
    overrides = OVERRIDES | {
        "ours, int8": {"moe_precision": "int8"},
        "ours, bf16": {"moe_precision": "bf16"},
        "ours, fairseq's search": {"moe_search": "fairseq"},
    }
    systems = {"stock dense": str(models.dense)} | {
        name: f'{models.moe} --model-overrides "{override}"' for name, override in overrides.items()
    }
    common, baseline = f"{models.data} --gen-subset {models.subset} --batch-size 64", 0.0
    for name, flags in systems.items():
        start = time.perf_counter()
        speed, bleu = generate(f"{common} --path {flags}", "", as_program=True)
        seconds, baseline = time.perf_counter() - start, baseline or speed
        harness.print_row(
            name, f"{speed:.0f}", f"{speed / baseline:.2f}x", f"{seconds:.1f}", f"{bleu:.2f}"
        )
