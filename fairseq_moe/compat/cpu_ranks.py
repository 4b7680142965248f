"""Lets fairseq 0.12.2 run several ranks on CPUs. It assumes that each rank has a GPU."""

import os
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from fairseq.distributed import utils
from fairseq.models import distributed_fairseq_model

from fairseq_moe.compat.patching import Function, around


@around(utils, "call_main")
def _launch_on_cpus(call_main: Function, cfg: Any, *args: Any, **kwargs: Any) -> Any:
    if cfg.common.tpu or (torch.cuda.is_available() and not cfg.common.cpu):
        return call_main(cfg, *args, **kwargs)
    settings = cfg.distributed_training
    if settings.distributed_backend == "nccl":
        settings.distributed_backend = "gloo"
    launched = (
        settings.distributed_init_method or settings.distributed_port > 0 or "RANK" in os.environ
    )
    ranks = settings.distributed_world_size
    if launched or ranks == 1:
        return call_main(cfg, *args, **kwargs)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    with patch.object(torch.cuda, "device_count", lambda: ranks):  # It spawns a rank for each.
        return call_main(cfg, *args, **kwargs)


@around(distributed_fairseq_model, "DistributedDataParallel")
def _name_no_gpu(build: Function, module: Any, **kwargs: Any) -> Any:
    if next(module.parameters()).is_cpu:
        kwargs |= {"device_ids": None, "output_device": None}
    return build(module, **kwargs)


@around(utils, "all_gather_list")
def _gather_without_cuda(gather: Function, data: Any, group: Any = None, **kwargs: Any) -> list:
    if dist.get_backend(group) != "gloo":
        return gather(data, group, **kwargs)
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, data, group)
    return gathered
