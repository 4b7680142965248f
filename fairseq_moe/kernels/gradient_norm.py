"""The Euclidean norm of many tensors."""

import torch
from torch import Tensor


def total_norm(tensors: list[Tensor]) -> Tensor:
    """In fp32, whatever their dtype."""
    if not tensors:
        return torch.zeros((), device="cpu")
    if tensors[0].is_cpu:
        # On a CPU, BLAS's dot product is faster than torch's norm, and rounds less.
        flat = (tensor.flatten().float() for tensor in tensors)
        return torch.stack([vector.dot(vector) for vector in flat]).sum().sqrt()
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).norm()
