"""Faults and probes. Each runs inside a command's process, before the command."""

import os
import shutil
import signal
from functools import partial
from itertools import count
from pathlib import Path

import torch
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from benchmarks.harness import intercept


def _on_third_step(action):
    calls = count(1)

    @intercept(FairseqTask, "train_step")
    def _(step, task, **arguments):
        return action(step, task, arguments) if next(calls) == 3 else step(task, **arguments)


def expert_overflow(rank):
    def poison(step, task, arguments):
        result = step(task, **arguments)
        arguments["model"].decoder.layers[1].moe_layer.experts.fc2.weight.grad[0, 0, 0] = torch.inf
        return result

    if rank == 1:
        _on_third_step(poison)


def out_of_memory(rank):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    if rank == 1:
        _on_third_step(fail)


def killed(rank):
    if rank == 1:
        _on_third_step(lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def killed_while_copying_a_checkpoint():
    def die(source, target):
        with open(target, "wb") as file:  # noqa: PTH123
            file.write(b"part of a file")
        os.kill(os.getpid(), signal.SIGKILL)

    shutil.copyfile = die


def everything_to_expert_0(rank):
    from fairseq_moe.moe.routers.base import Router

    Router.choose = lambda self, scores, hints: scores.new_zeros(len(scores), 1, dtype=torch.int64)


def report_batches(rank):
    @intercept(FairseqTask, "train_step")
    def _(step, task, **arguments):
        if not arguments["ignore_grad"]:
            print("SENTENCES", *arguments["sample"]["id"].tolist(), flush=True)
        return step(task, **arguments)


def report_traffic(rank):
    for name in ("all_reduce", "all_to_all_single"):

        @intercept(torch.distributed, name)
        def _(send, tensor, *args, name=name, **kwargs):
            print("SENT", name, tensor.dtype, tensor.numel(), flush=True)
            return send(tensor, *args, **kwargs)


def autocast_and_report_traffic(rank):
    report_traffic(rank)

    @intercept(FairseqTask, "train_step")
    def _(step, task, **arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return step(task, **arguments)


def own_disk(folder, rank):
    (folder / str(rank)).mkdir(exist_ok=True)
    os.chdir(folder / str(rank))


def killed_before_a_rename():
    Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def own_file(rank):
    Trainer.checkpoint_suffix = f"-shard{rank}"


def amp_on_the_cpu(replace=setattr):
    """fairseq's --amp asks CUDA for its autocast and its scaler, so on a CPU it would be fp32."""
    replace(torch.cuda.amp, "autocast", partial(torch.autocast, "cpu", torch.float16))
    replace(torch.cuda.amp, "GradScaler", partial(torch.amp.GradScaler, "cpu"))
