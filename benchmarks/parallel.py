"""Two gloo ranks that share their experts, beside DeepSpeed's expert-parallel layer."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import harness, training

RANKS = 2
CASES = [training.Case(tokens=2048), training.Case("odd", 32, 37, 5003, 1500, updates=4)]
SYSTEMS = {
    "ours": f"{training.OURS} --moe-expert-parallel-size {RANKS}",
    "ours, replicated": training.OURS,
    "deepspeed": training.SYSTEMS["deepspeed"] + f" --peer-ranks {RANKS}",
}


def _rank(data: str, case: training.Case, flags: str) -> tuple[float, ...]:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
    sent = {"all_to_all_single": 0, "all_reduce": 0}
    for name in sent:

        @harness.intercept(dist, name)
        def _count(send: Any, *args: Any, name: str = name, **kwargs: Any) -> Any:
            sent[name] += (args[0] if args else kwargs.get("output", kwargs.get("tensor"))).nbytes
            return send(*args, **kwargs)

    speed, memory = training.train_in_this_process(data, case, flags)
    return speed, *(size / (case.updates + 1) / 2**20 for size in sent.values()), memory


def run() -> None:
    harness.print_header("Case", "System", "Words/s", "All-to-all MB", "All-reduce MB", "Peak MB")
    for case in CASES:
        for name, flags in SYSTEMS.items():
            with TemporaryDirectory() as data, ThreadPoolExecutor(RANKS) as pool:
                training.write_corpus(Path(data), case)
                # DeepSpeed's layer needs the backend that leaves its experts out.
                flags += f""" --cpu --ddp-backend legacy_ddp --distributed-world-size {RANKS}
                    --distributed-no-spawn --distributed-init-method file://{data}/store"""
                jobs = [
                    pool.submit(
                        harness.in_new_process,
                        _rank,
                        data,
                        case,
                        f"{flags} --distributed-rank {rank}",
                    )
                    for rank in range(RANKS)
                ]
                speed, *sizes = map(sum, zip(*(job.result() for job in jobs), strict=True))
            harness.print_row(
                str(case), name, f"{speed:,.0f}", *(f"{size / RANKS:,.1f}" for size in sizes)
            )
