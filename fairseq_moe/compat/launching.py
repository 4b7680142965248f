"""Lets fairseq run several ranks on CPUs. It assumes that each rank has a GPU."""

import os
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from fairseq.distributed import utils
from fairseq.models import distributed_fairseq_model

from fairseq_moe.compat.patching import Function, around


@around(utils, "call_main")
def _launch_on_cpus(call_main: Function, cfg: Any, main: Function, **kwargs: Any) -> Any:
    if cfg.common.tpu or (torch.cuda.is_available() and not cfg.common.cpu):
        return call_main(cfg, main, **kwargs)
    settings = cfg.distributed_training
    if settings.distributed_backend == "nccl":
        settings.distributed_backend = "gloo"
    launched = (
        settings.distributed_init_method or settings.distributed_port > 0 or "RANK" in os.environ
    )
    ranks = settings.distributed_world_size
    if launched or ranks == 1:
        return call_main(cfg, main, **kwargs)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    with TemporaryDirectory() as folder:
        settings.distributed_init_method = f"file://{folder}/ranks"
        settings.distributed_rank = None  # Each process takes its own number.
        return torch.multiprocessing.spawn(utils.distributed_main, (main, cfg, kwargs), ranks)


@around(distributed_fairseq_model, "DistributedDataParallel")
def _name_no_gpu(
    build: Function, module: Any, device_ids: Any, output_device: Any, *rest: Any, **kwargs: Any
) -> Any:
    if next(module.parameters()).is_cpu:
        device_ids = output_device = None
    return build(module, device_ids, output_device, *rest, **kwargs)


@around(utils, "all_gather_list")
def _gather_without_cuda(gather: Function, data: Any, group: Any, *rest: Any) -> list:
    if dist.get_backend(group) != "gloo":
        return gather(data, group, *rest)
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, data, group)
    return gathered
