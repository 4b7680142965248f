"""What Meta's fork and Hugging Face have in common: a tensor for each expert, under other names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from fairseq_moe.checkpoints.file import Weights
from fairseq_moe.checkpoints.on_disk import stacked
from fairseq_moe.errors import InputError
from fairseq_moe.settings import SIDES

EXPERT = re.compile(r"(.*\.moe_layer\.experts)\.(\d+)(\..*)")


def renamed(key: str, table: Mapping[str, str]) -> str:
    for old, new in table.items():
        key = key.replace(old, new)
    return key


def stack_experts(weights: Weights, count: int, scratch: Path) -> Weights:
    """Joins `...experts.J.fc1.weight` and the like, in files of the folder `scratch`."""
    joined: Weights = {}
    parts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in weights.items():
        if match := EXPERT.fullmatch(key):
            parts[match[1] + match[3]][int(match[2])] = tensor
        else:
            joined[key] = tensor
    for key, experts in parts.items():
        if missing := set(range(count)) - experts.keys():
            raise InputError(f"no shard holds expert {min(missing)} of {key}.")
        if len(experts) > count or len({(each.shape, each.dtype) for each in experts.values()}) > 1:
            raise InputError(
                f"{key} does not fit {count} experts; the shards are not of one model."
            )
    for key, experts in tqdm(parts.items(), "experts", disable=None):
        joined[key] = stacked((experts[index] for index in range(count)), scratch)
    return joined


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
