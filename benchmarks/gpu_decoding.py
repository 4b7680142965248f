"""Decoding on a GPU, beside CTranslate2 and stock fairseq on the dense twin."""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import decoding, engines, harness
from benchmarks.decoding import Case, Models

CASES = [
    Case(sentences=4096),
    Case("base", sentences=4096, words=32_000),
    Case("base", sentences=1024, words=256_000),
]
SYSTEMS = ["ours", "ours, compiled"]
CALLS = {"all at once": (None, 1), "64 at a time": (64, 6), "one at a time": (1, 12)}
"""The sentences in a call, and the number of calls."""


def _settings(sentences: int) -> list[engines.Setting]:
    """CTranslate2's workers share the GPU, and hide each other's waits."""
    uses = product((1, 2, 4), (256, 1024)) if sentences > 1 else [(1, 1)]
    return sorted({(workers, 1, min(size, -(-sentences // workers))) for workers, size in uses})


def compare(models: Models, case: Case, precisions: list[str], device: str) -> list[list[str]]:
    sources, rows = engines.sources_of(models)[1], []
    with engines.rival_of(models, device) as rival:
        for precision in precisions:
            ours = {
                name: engines.our_engine(models, case, precision, name == "compiled", device)
                for name in ("plain", "compiled")
            }
            for name, (size, count) in CALLS.items():
                size = size or len(sources)
                calls = [sources[n : n + size] for n in range(0, len(sources), size)][:count]
                theirs = rival.timers(precision, _settings(size), case, calls)
                *own, other = engines.speeds(ours, theirs, calls).values()
                cells = (f"{speed:,.0f} ({speed / other:.2f}x)" for speed in own)
                rows.append([precision, name, f"{other:,.0f}", *cells])
    return rows


def print_header() -> None:
    harness.print_header("Model", "Precision", "Sentences", "CTranslate2", "ours", "ours, compiled")


def print_comparison(name: str, models: Models, case: Case, device: str) -> None:
    precisions = ["fp16", "fp32"] if device == "cuda" else ["fp32"]
    for row in harness.in_new_process(compare, models, case, precisions, device):
        harness.print_row(name, *row)


def run(cases: list[Case], device: str) -> None:
    """It ends with `fairseq-generate` on the second case."""
    with TemporaryDirectory() as folder:
        models = {case: decoding.random_models(Path(folder), case) for case in cases}
        print_header()
        for case in cases:
            print_comparison(str(case), models[case], case, device)
        harness.print_header("Case", "stock dense", *SYSTEMS)
        precision = "--fp16" if device == "cuda" else ""
        decoding.print_speeds(models[cases[1]], cases[1], SYSTEMS, precision)


def run_trained(run: Path, device: str) -> None:
    print_header()
    with TemporaryDirectory() as folder:
        models = decoding.trained_models(run, Path(folder))
        print_comparison("trained", models, Case(length=0), device)
