"""Which dtype an operation takes, and which it computes in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fairseq_moe.kernels import hardware

HALF_DTYPES = (torch.float16, torch.bfloat16)


def autocasting(device: torch.device) -> bool:
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def no_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if autocasting(device) else nullcontext()


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` as autocast would hand it to a matrix product."""
    if autocasting(tensor.device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """Refuses mixed operands as CUDA does, so that an upcast on the CPU cannot hide them."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1:
        raise TypeError(
            f"the operands of a product have unequal dtypes: {sorted(map(str, dtypes))}"
        )
    return dtypes.pop()


@contextmanager
def operands(*tensors: Any) -> Iterator[list[Any]]:
    """Apply autocast to the operands of a hand-written product, and suspend it for the product."""
    cast = [None if tensor is None else autocast(tensor) for tensor in tensors]
    common_dtype(*(tensor for tensor in cast if tensor is not None))
    with no_autocast(tensors[0].device):
        yield cast


def widened(tensor: Tensor) -> Tensor:
    """A CPU without instructions for a half-precision dtype multiplies it fastest as fp32."""
    if tensor.dtype not in HALF_DTYPES or not tensor.is_cpu:
        return tensor
    return tensor if tensor.dtype == torch.bfloat16 and hardware.NATIVE_BF16 else tensor.float()


def einsum(equation: str, *tensors: Tensor) -> Tensor:
    """`torch.einsum` in its operands' one dtype. Autocast does not reconcile them."""
    dtype = common_dtype(*tensors)
    with no_autocast(tensors[0].device):
        return torch.einsum(equation, *map(widened, tensors)).to(dtype)
