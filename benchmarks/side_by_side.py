"""Runs fairseq commands at once in one folder, each on half of the cores."""

import fcntl
import os
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from fairseq_moe.errors import InputError


def run_side_by_side(folder: Path, command: str, flags: dict[str, str]) -> None:
    """The command named NAME adds its output to NAME.log. The first to fail stops the others."""
    # Even alone: the thread count changes rounding, and a resumed run must repeat a whole one.
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // 2))}
    program = [sys.executable, "-X", "utf8", "-m", f"fairseq_cli.{command}"]
    with ExitStack() as stack:
        # The commands inherit the lock, so it holds even if they outlive this process.
        lock = stack.enter_context((folder / "lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"another run is using {folder}; stop it first.") from error
        running = {}
        for name, words in flags.items():
            log = stack.enter_context((folder / f"{name}.log").open("a"))
            process = subprocess.Popen(
                program + shlex.split(words),
                cwd=folder,
                env=os.environ | threads,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
            )
            running[log.name] = stack.enter_context(process)
            stack.callback(process.terminate)
        while running:
            time.sleep(0.2)
            for path, process in list(running.items()):
                if process.poll():
                    raise InputError(f"fairseq's {command} failed; see the end of {path}.")
                if process.returncode == 0:
                    del running[path]
