"""What Meta's fork and Hugging Face have in common: a tensor for each expert, under other names."""

import re
from typing import Any

from torch import Tensor

from fairseq_moe.checkpoints.file import Weights
from fairseq_moe.errors import InputError
from fairseq_moe.settings import SIDES


def renamed(key: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        key = key.replace(old, new)
    return key


class ExpertStacker:
    """Collects `...experts.J.fc1.weight` and the like into stacked tensors."""

    def __init__(self, count: int, weights: Weights) -> None:
        self.count, self.weights = count, weights
        self._missing: dict[str, set[int]] = {}

    def add(self, key: str, tensor: Tensor, first_expert: int = 0) -> None:
        match = re.fullmatch(r"(.*\.moe_layer\.experts)\.(\d+)(\..*)", key)
        if match is None:
            self.weights[key] = tensor
            return
        stacked, index = match[1] + match[3], first_expert + int(match[2])
        if stacked not in self._missing:
            self.weights[stacked] = tensor.new_empty(self.count, *tensor.shape)
            self._missing[stacked] = set(range(self.count))
        if index not in self._missing[stacked] or tensor.shape != self.weights[stacked].shape[1:]:
            raise InputError(
                f"{key} does not fit among {self.count} experts; the shards are not of one model."
            )
        self.weights[stacked][index] = tensor
        self._missing[stacked].remove(index)

    def require_all(self) -> None:
        for key, missing in self._missing.items():
            if missing:
                raise InputError(f"no shard holds expert {min(missing)} of {key}.")


def frequency_settings(weights: Weights) -> dict[str, Any]:
    """Which layers are MoE, read from the keys. These formats can say only "every Nth"."""
    settings = {}
    for side in SIDES:
        layers = {int(key.split(".")[2]) for key in weights if key.startswith(f"{side}.layers.")}
        sparse = sorted(
            i for i in layers if f"{side}.layers.{i}.moe_layer.experts.fc1.weight" in weights
        )
        frequency = sparse[0] + 1 if sparse else 0
        if sparse and sparse != list(range(frequency - 1, len(layers), frequency)):
            raise InputError(
                f"the format cannot express --{side}-moe-layers {','.join(map(str, sparse))}, "
                "which are not every Nth layer."
            )
        if layers:
            settings[f"{side}_moe_freq"] = frequency
    return settings
