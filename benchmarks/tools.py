"""Each `fairseq-moe` tool, on a small input and on one ten times larger."""

import random
import shlex
import sys
import time
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import decoding, harness, training

SENTENCES, EXPERTS = 2000, 8


def _seconds(flags: str) -> float:
    """Without the imports, which take a few seconds whatever the input."""
    for module in ("average", "convert", "pack", "prepare", "prune", "report", "upcycle"):
        import_module(f"fairseq_moe.tools.{module}")
    sys.argv = ["fairseq-moe", *shlex.split(flags)]
    start = time.perf_counter()
    import_module("fairseq_moe.cli.main").main()
    return time.perf_counter() - start


def _commands(root: Path, scale: int) -> dict[str, str]:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(9000)]
    for language in ("en", "de"):
        lines = (" ".join(rng.choices(words, k=15)) for _ in range(10 * SENTENCES * scale))
        (root / f"text.{language}").write_text("\n".join(lines))
    harness.write_corpus(root, 8000, 15, 100)
    harness.write_corpus(root, 8000, 15, SENTENCES * scale // 2, "valid")
    dense = decoding.random_model(
        root, "tiny", training.SYSTEMS["stock dense"] + " --share-all-embeddings"
    )
    small, large, data = root / "small.pt", root / "large.pt", f"--data {root}"
    harness.in_new_process(_seconds, f"upcycle {dense} --output {small}")
    return {
        "prepare, 20,000 pairs": f"prepare -s en -t de --trainpref {root}/text --destdir {root}/bin",
        "upcycle, 8 experts": f"upcycle {dense} --moe-expert-count {EXPERTS * scale} --output {large}",
        "average, 5 checkpoints": f"average {f'{small} ' * 5 * scale} --output {root}/mean.pt",
        "pack to int8, 8 experts": f"pack {large} {data} --precision int8 --output {root}/packed.pt",
        "export, 8 experts": f"export {large} {data} --output {root}/exported",
        "import, 8 experts": f"import {root}/exported {data} --output {root}/imported.pt",
        "prune without repair, 1,000 sentences": f"""prune {small} {data} --keep 6
            --repair-steps 0 --output {root}/pruned.pt""",
        "report, 1,000 sentences": f"report {small} {data} --output {root}/report.html",
    }


def run() -> None:
    times: dict[str, list[str]] = {}
    for scale in (1, 10):
        with TemporaryDirectory() as folder:
            for name, flags in _commands(Path(folder), scale).items():
                times.setdefault(name, []).append(f"{harness.in_new_process(_seconds, flags):.2f}")
    harness.print_header("Tool and input", "Seconds", "At ten times the input")
    for name, seconds in times.items():
        harness.print_row(name, *seconds)
