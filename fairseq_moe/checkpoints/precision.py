"""Matrices that are stored in fewer bits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fairseq_moe.checkpoints.on_disk import stacked
from fairseq_moe.errors import SettingError
from fairseq_moe.kernels.decoding_weights import quantised

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def stored_in(weights: dict[str, Tensor], precision: str, scratch: Path) -> dict[str, Any]:
    """Routers, norms and biases are small and sensitive, so they stay as they are."""
    stored: dict[tuple, Any] = {}  # Tied weights stay one tensor.

    def store(key: str, tensor: Tensor) -> Any:
        if len(tensor.shape) < 2 or not key.endswith(".weight") or ".router." in key:
            return tensor
        if len(tensor.shape) == 3:
            return _narrowed_experts(key, tensor, precision, scratch)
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


def _narrowed_experts(key: str, experts: Any, precision: str, scratch: Path) -> Any:
    """One at a time."""
    parts = (_narrowed(key, expert, precision) for expert in experts)
    if precision != "int8":
        return stacked(parts, scratch)
    scales = []

    def integers(part: dict[str, Tensor]) -> Tensor:
        scales.append(part["scales"])
        return part["int8"]

    return {"int8": stacked(map(integers, parts), scratch), "scales": torch.stack(scales)}


class Int8Experts:
    """Stands in for their stacked weights, and widens those that are indexed."""

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        self._integers, self._scales, self.shape = integers, scales, integers.shape

    def __getitem__(self, index: Any) -> Tensor:
        return self._integers[index] * self._scales[index]


def is_int8(weights: dict[str, Any]) -> bool:
    return any(isinstance(stored, dict) for stored in weights.values())


def widen_int8(weights: dict[str, Any], with_experts: bool) -> None:
    widened: dict[int, tuple[dict, Tensor]] = {}
    for key, stored in weights.items():
        if not (isinstance(stored, dict) and "int8" in stored):
            continue
        if ".moe_layer.experts." in key and not with_experts:
            weights[key] = Int8Experts(stored["int8"], stored["scales"])
        else:
            if id(stored) not in widened:
                widened[id(stored)] = stored, stored["int8"] * stored["scales"]
            weights[key] = widened[id(stored)][1]
