"""Whole `fairseq-train` updates: words a second, and peak memory."""

import resource
import time
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from fairseq.trainer import Trainer

from benchmarks import harness


class Case(NamedTuple):
    size: str = "tiny"
    experts: int = 8
    length: int = 15
    vocabulary: int = 8000
    tokens: int = 4096
    precision: str = "fp32"
    updates: int = 6
    batches: int = 60
    """Roughly, in the corpus."""
    untimed: int = 1
    """Updates before those that count."""

    def __str__(self) -> str:
        return (
            f"{self.size}, {self.experts} experts, length {self.length}, "
            f"{self.vocabulary / 1000:.0f}k words, {self.tokens} tokens, {self.precision}"
        )


CASES = {
    "tiny": Case(),
    "tiny-64": Case(experts=64, updates=5),
    "long": Case(length=200),
    "32k": Case(vocabulary=32000, tokens=8192, updates=3),
    "odd": Case("odd", 12, 37, 5003, 2900),
    "iwslt-64": Case("iwslt", 64, tokens=1024, updates=3),
    "base": Case("base", vocabulary=32000, tokens=1024, updates=5),
    "bf16": Case(precision="bf16", updates=3),
    "fp16": Case(tokens=1024, precision="fp16", updates=2),
}
PEERS = ("deepspeed", "mixture-of-experts", "nllb-moe")
OURS = "--arch moe_transformer --criterion moe_label_smoothed_cross_entropy --moe-expert-count {}"
SYSTEMS = {
    "ours": OURS,
    "ours, dense": OURS + " --moe-freq 0",
    "stock dense": "--arch transformer --criterion label_smoothed_cross_entropy",
    **{
        peer: f"--arch peer_transformer --criterion peer_cross_entropy --peer {peer} --experts {{}}"
        for peer in PEERS
    },
}


class Measurement(NamedTuple):
    words_per_second: float
    peak_megabytes: float
    first_update_seconds: float


def write_corpus(folder: Path, case: Case) -> None:
    harness.write_corpus(
        folder, case.vocabulary, case.length, case.batches * case.tokens // case.length
    )


def train_in_this_process(data: str, case: Case, flags: str) -> Measurement:
    import_module("benchmarks.peers")
    starts, marks = [], []

    @harness.intercept(Trainer, "train_step")
    def _mark(step: Any, trainer: Any, samples: list[dict], *others: Any) -> Any:
        starts.append(time.perf_counter())
        log = step(trainer, samples, *others)
        if trainer.cuda:
            torch.cuda.synchronize()
        marks.append((time.perf_counter(), sum(sample["ntokens"] for sample in samples)))
        return log

    precision = "" if case.precision == "fp32" else f"--{case.precision} --fp16-init-scale 1"
    harness.fairseq(
        "train",
        f"""{data} {harness.size_flags(case.size)} {precision}
        --share-all-embeddings --dropout 0.1 --label-smoothing 0.1 --optimizer adam --lr 1e-5
        --max-tokens {case.tokens} --max-update {case.untimed + case.updates} --save-dir {data} --no-save
        --valid-subset train --disable-validation --num-workers 0 --distributed-world-size 1
        {flags.format(case.experts)}""",
    )
    # From one update's end to the next, so that loading and logging count, and warm-up does not.
    speeds = [words / (end - start) for (start, _), (end, words) in pairwise(marks)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Measurement(median(speeds[-case.updates :]), peak, marks[0][0] - starts[0])


def measure(case: Case, systems: dict[str, str]) -> dict[str, Measurement | None]:
    """None marks a peer that cannot run the case."""
    results: dict[str, Measurement | None] = {}
    with TemporaryDirectory() as data:
        write_corpus(Path(data), case)
        for name, flags in systems.items():
            try:
                results[name] = harness.in_new_process(train_in_this_process, data, case, flags)
            except Exception:
                if name not in PEERS or case.precision == "fp32":
                    raise
                results[name] = None
    return results


def run(names: list[str]) -> dict[str, dict[str, float]]:
    """Print the table, and return each system's speed by case."""
    harness.print_header(
        "Case", *SYSTEMS, "vs best peer", "vs stock dense", "Peak MB, ours / best peer"
    )
    speeds = {}
    for name in names or CASES:
        results = {key: value for key, value in measure(CASES[name], SYSTEMS).items() if value}
        speed = speeds[name] = {key: value.words_per_second for key, value in results.items()}
        best = max(set(PEERS) & set(speed), key=speed.__getitem__)
        harness.print_row(
            f"`{name}`: {CASES[name]}",
            *(f"{speed[system]:,.0f}" if system in speed else "fails" for system in SYSTEMS),
            *(f"{speed['ours'] / speed[other]:.2f}x" for other in (best, "stock dense")),
            f"{results['ours'].peak_megabytes:,.0f} / {results[best].peak_megabytes:,.0f}",
        )
    return speeds


def run_precisions() -> None:
    harness.print_header("Precision", "Words/s")
    for precision in ("fp32", "fp16", "bf16"):
        result = measure(Case(precision=precision), {"ours": OURS})["ours"]
        assert result
        harness.print_row(precision, f"{result.words_per_second:,.0f}")


def run_scaling() -> None:
    harness.print_header("Dispatch", "Time at 10x the tokens", "Peak memory at 10x the tokens")
    systems = {name: f"{OURS} --moe-dispatch {name}" for name in ("sorted", "einsum")}
    small, large = (measure(Case(tokens=tokens, updates=2), systems) for tokens in (2048, 20480))
    for name in systems:
        before, after = small[name], large[name]
        assert before and after
        harness.print_row(
            name,
            f"{10 * before.words_per_second / after.words_per_second:.1f}x",
            f"{after.peak_megabytes / before.peak_megabytes:.1f}x",
        )
