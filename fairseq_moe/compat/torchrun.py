"""Makes fairseq's main join the ranks that torchrun has started."""

import os
from typing import Any

from fairseq.distributed import utils

from fairseq_moe.compat.patching import Function, around

VARIABLES = {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}


@around(utils, "infer_init_method")
def _join_the_other_ranks(infer: Function, cfg: Any, *rest: Any) -> None:
    """Main trains alone where a rank sees at most one GPU, and divides by zero with none."""
    launched = os.environ.keys() >= VARIABLES and cfg.distributed_init_method is None
    if not launched or cfg.tpu or cfg.pipeline_model_parallel:
        infer(cfg, *rest)
        return
    cfg.distributed_init_method = "env://"
    cfg.distributed_world_size = int(os.environ["WORLD_SIZE"])
    cfg.distributed_rank = int(os.environ["RANK"])
    cfg.distributed_no_spawn = True
