"""Matrices that are stored in fewer bits."""

from typing import Any

import torch
from torch import Tensor

from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.decoding_weights import quantised

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def stored_in(weights: dict[str, Tensor], precision: str) -> dict[str, Any]:
    """Routers, norms and biases are small and sensitive, so they stay as they are."""
    stored: dict[tuple, Any] = {}  # Tied weights stay one tensor.

    def store(key: str, tensor: Tensor) -> Any:
        if tensor.dim() < 2 or not key.endswith(".weight") or ".router." in key:
            return tensor
        if (place := (tensor.data_ptr(), tensor.shape)) not in stored:
            stored[place] = _narrowed(key, tensor, precision)
        return stored[place]

    return {key: store(key, tensor) for key, tensor in weights.items()}


def _narrowed(key: str, matrix: Tensor, precision: str) -> Any:
    if precision == "int8":  # No tensor, so that a program which ignores the scales fails.
        return dict(zip(("int8", "scales"), quantised(matrix.float(), 127), strict=True))
    narrowed = matrix.to(DTYPES[precision])
    if narrowed.isinf().any():
        raise SettingError(f"{key} is too large for --precision {precision}; use bf16.")
    return narrowed


def is_int8(weights: dict[str, Any]) -> bool:
    return any(isinstance(stored, dict) for stored in weights.values())


def widen_int8(weights: dict[str, Any]) -> None:
    widened: dict[int, tuple[dict, Tensor]] = {}
    for key, stored in weights.items():
        if isinstance(stored, dict) and "int8" in stored:
            if id(stored) not in widened:
                widened[id(stored)] = stored, stored["int8"] * stored["scales"]
            weights[key] = widened[id(stored)][1]
