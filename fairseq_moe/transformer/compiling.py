"""`--moe-compile`: in training, each layer is one graph for batches of every shape."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

from fairseq_moe.kernels.grouped_backends import backend_for

# By the module that holds them. An older torch lacks some.
SETTINGS: dict[str, dict[str, Any]] = {
    "torch._dynamo.config": {
        # All layers share one function, and so would share a limit of 8 graphs.
        "cache_size_limit": 256,
        "specialize_float": True,
        # DDP overlaps its exchanges between layers already, so it need not cut their graphs.
        "optimize_ddp": False,
    },
    # Sizes that happen to be equal in the first batch must not be taken for one size.
    "torch.fx.experimental._config": {"use_duck_shape": False},
    # fairseq goes backward outside autocast, which keeps the routers' gradients in fp32.
    "torch._functorch.config": {"backward_pass_autocast": "off"},
}
# This fusion suits some batch sizes only, and the others would compile again.
INDUCTOR_OPTIONS = {"triton.mix_order_reduction": False}


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.assume_constant_result(backend_for)
    known = import_module("torch._inductor").list_options()
    options: Any = {name: value for name, value in INDUCTOR_OPTIONS.items() if name in known}
    captured = torch.compile(function, fullgraph=True, dynamic=True, options=options)
    for name, settings in SETTINGS.items():
        module = import_module(name)
        captured = module.patch({k: v for k, v in settings.items() if hasattr(module, k)})(captured)
    return captured
