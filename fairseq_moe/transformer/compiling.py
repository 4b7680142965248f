"""`--moe-compile`: in training, each layer is one graph for batches of every shape."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

from fairseq_moe.kernels.grouped_backends import backend_for

# All layers share one function, and so torch's limit of 8 graphs for it. A model has four kinds.
MOST_GRAPHS = 256


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    dynamo, shapes = map(import_module, ("torch._dynamo.config", "torch.fx.experimental._config"))
    torch.compiler.assume_constant_result(backend_for)
    captured = torch.compile(function, fullgraph=True, dynamic=True)
    # Sizes that happen to be equal in the first batch must not be taken for one size.
    captured = shapes.patch(use_duck_shape=False)(captured)
    # DDP overlaps its exchanges between layers already, so it need not cut their graphs.
    settings = {"cache_size_limit": MOST_GRAPHS, "specialize_float": True, "optimize_ddp": False}
    return dynamo.patch(settings)(captured)
