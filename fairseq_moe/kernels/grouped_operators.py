"""The Triton kernels and the plain loop as torch operators. Triton is imported on first use."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fairseq_moe.kernels.operators import operator

PRODUCT = "(Tensor x, Tensor? index, Tensor right, Tensor? bias, Tensor ends) -> Tensor"
GRADIENTS = "(Tensor grad, Tensor x, Tensor? index, Tensor ends) -> (Tensor, Tensor)"


class Operators:
    """The two functions of a module of this package."""

    def __init__(self, module: str) -> None:
        def register(name: str, signature: str, shapes: Any) -> Any:
            def launch(*arguments: Any) -> Any:
                function = getattr(import_module(f"fairseq_moe.kernels.{module}"), name)
                with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device.
                    return function(*arguments)

            return operator(f"{module}_{name}{signature}", launch, shapes)

        self.product = register("product", PRODUCT, _shape_of_product)
        self.gradients = register("gradients", GRADIENTS, _shapes_of_gradients)


def _shape_of_product(x: Tensor, index: Tensor | None, right: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x if index is None else index).size(0), right.size(2))


def _shapes_of_gradients(grad: Tensor, x: Tensor, _: Any, ends: Tensor) -> tuple[Tensor, Tensor]:
    shape = ends.size(0) - 1, grad.size(1)
    return x.new_empty(*shape, x.size(1)), x.new_empty(shape)
