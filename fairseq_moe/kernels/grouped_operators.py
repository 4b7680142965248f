"""The Triton kernels and the plain loop as torch operators. Triton is imported on first use."""

from typing import Any

from torch import Tensor

from fairseq_moe.kernels.operators import launcher, operator

PRODUCT = "(Tensor x, Tensor? index, Tensor right, Tensor? bias, Tensor ends) -> Tensor"
GRADIENTS = "(Tensor grad, Tensor x, Tensor? index, Tensor ends) -> (Tensor, Tensor)"


class Operators:
    """The two functions of a module of this package."""

    def __init__(self, module: str) -> None:
        def register(name: str, signature: str, shapes: Any) -> Any:
            return operator(f"{module}_{name}{signature}", launcher(module, name), shapes)

        self.product = register("product", PRODUCT, _shape_of_product)
        self.gradients = register("gradients", GRADIENTS, _shapes_of_gradients)


def _shape_of_product(x: Tensor, index: Tensor | None, right: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x if index is None else index).size(0), right.size(2))


def _shapes_of_gradients(grad: Tensor, x: Tensor, _: Any, ends: Tensor) -> tuple[Tensor, Tensor]:
    shape = ends.size(0) - 1, grad.size(1)
    return x.new_empty(*shape, x.size(1)), x.new_empty(shape)
