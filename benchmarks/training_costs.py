"""Where an update's time goes, and what `--moe-compile` changes."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from fairseq.trainer import Trainer

from benchmarks import harness
from benchmarks.training import CASES, OURS, Case, Measurement, train_in_this_process, write_corpus

WARM_UP = 2
KINDS = {
    "Products": ("::mm", "::addmm", "_linear_pointwise"),
    "Attention": ("::bmm", "_attention"),
    "Adam and norm": ("_adamw", "::dot"),
    "Copying and zeroing": ("::copy_", "::fill_", "::index_select"),
}


def _shares(data: str, case: Case) -> list[float]:
    profile = torch.profiler.profile()

    @harness.intercept(Trainer, "train_step")
    def _start(step: Any, trainer: Any, *others: Any) -> Any:
        if trainer.get_num_updates() == WARM_UP:
            profile.start()
        log = step(trainer, *others)
        if trainer.get_num_updates() > case.updates:
            profile.stop()
        return log

    train_in_this_process(data, case, OURS)
    times = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    return [
        sum(times[key] for key in times if any(name in key for name in names)) / sum(times.values())
        for names in KINDS.values()
    ]


def run_shares(names: list[str]) -> None:
    harness.print_header("Case", *KINDS, "All else")
    for name in names or ("tiny", "tiny-64", "long", "odd", "iwslt-64", "base"):
        with TemporaryDirectory() as data:
            write_corpus(Path(data), CASES[name])
            shares = harness.in_new_process(_shares, data, CASES[name])
        harness.print_row(f"`{name}`", *(f"{share:.0%}" for share in (*shares, 1 - sum(shares))))


def _train_with_cache(data: str, case: Case, flags: str) -> Measurement:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{data}/compiled"
    return train_in_this_process(data, case, f"{OURS} {flags}")


def run_compiled(names: list[str]) -> None:
    harness.print_header("Case", "Words/s", "Compiled", "First update, s", "With torch's cache, s")
    for name in names or ("tiny", "odd", "base"):
        with TemporaryDirectory() as data:
            write_corpus(Path(data), CASES[name])
            plain, cold, warm = (
                harness.in_new_process(_train_with_cache, data, CASES[name], flags)
                for flags in ("", "--moe-compile", "--moe-compile")
            )
        harness.print_row(
            f"`{name}`",
            *(f"{run.words_per_second:,.0f}" for run in (plain, warm)),
            *(f"{run.first_update_seconds:.0f}" for run in (cold, warm)),
        )
