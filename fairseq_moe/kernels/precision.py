"""Which dtype an operation takes, and which it computes in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def _autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def no_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if _autocasting(device) else nullcontext()


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` as autocast would hand it to a matrix product."""
    if _autocasting(tensor.device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def common_dtype(*operands: Tensor) -> torch.dtype:
    """Refuses mixed operands as CUDA does, so that an upcast on the CPU cannot hide them."""
    dtypes = {operand.dtype for operand in operands}
    if len(dtypes) > 1:
        raise TypeError(
            f"the operands of a product have unequal dtypes: {sorted(map(str, dtypes))}"
        )
    return dtypes.pop()


def widened(tensor: Tensor) -> Tensor:
    """A CPU multiplies half-precision matrices fastest by way of fp32."""
    return tensor.float() if tensor.is_cpu and tensor.dtype in HALF_DTYPES else tensor


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """`torch.einsum` in its operands' one dtype. Autocast does not reconcile them."""
    dtype = common_dtype(*operands)
    with no_autocast(operands[0].device):
        return torch.einsum(equation, *map(widened, operands)).to(dtype)
