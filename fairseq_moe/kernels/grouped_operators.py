"""Our Triton kernels as torch operators of one launch each. Triton is imported on first use."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fairseq_moe", "DEF")
_LIBRARY.define(
    "product(Tensor x, Tensor? index, Tensor right, Tensor? bias, Tensor ends) -> Tensor"
)
_LIBRARY.define("gradients(Tensor grad, Tensor x, Tensor? index, Tensor ends) -> (Tensor, Tensor)")


def _register(name: str) -> Any:
    def launch(*arguments: Any) -> Any:
        kernel = getattr(import_module("fairseq_moe.kernels.grouped_triton"), name)
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device.
            return kernel(*arguments)

    _LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
    return getattr(torch.ops.fairseq_moe, name).default


product, gradients = _register("product"), _register("gradients")


@torch.library.register_fake(product)
def _shape_of_product(x: Tensor, index: Tensor | None, right: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x if index is None else index).size(0), right.size(2))


@torch.library.register_fake(gradients)
def _shapes_of_gradients(grad: Tensor, x: Tensor, _: Any, ends: Tensor) -> tuple[Tensor, Tensor]:
    shape = ends.size(0) - 1, grad.size(1)
    return x.new_empty(*shape, x.size(1)), x.new_empty(shape)
