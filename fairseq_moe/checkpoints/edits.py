"""Averaging, upcycling and pruning, on weights alone."""

from pathlib import Path

from torch import Tensor

from fairseq_moe.checkpoints.file import Weights
from fairseq_moe.checkpoints.on_disk import stacked
from fairseq_moe.moe import MoELayer

PARTS = ("fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias")
PER_EXPERT = (
    "router.weight",
    "router.balance.bias",
    "router.balance.share",
    *(f"experts.{part}" for part in PARTS),
)


def start_mean(weights: Weights) -> Weights:
    """An fp32 copy. Tied weights stay one tensor."""
    copies: dict[tuple, Tensor] = {}
    for tensor in weights.values():
        if (place := (tensor.data_ptr(), tensor.shape)) not in copies:
            copies[place] = tensor.float().clone() if tensor.is_floating_point() else tensor.clone()
    return {key: copies[tensor.data_ptr(), tensor.shape] for key, tensor in weights.items()}


def add_to_mean(mean: Weights, weights: Weights, count: int) -> None:
    """`count` includes `weights`. Integers are not averaged: the last value wins."""
    for key in {id(tensor): key for key, tensor in mean.items()}.values():
        if mean[key].is_floating_point():
            mean[key].lerp_(weights[key].float(), 1 / count)
        else:
            mean[key].copy_(weights[key])


def upcycle_layer(weights: Weights, name: str, layer: MoELayer) -> None:
    """Copy a dense network into each expert of a new `layer`, undoing the scaling of masking."""
    dense = {part: weights.pop(f"{name}.{part}") for part in PARTS}
    config, new = layer.config, layer.state_dict()
    gains = {"experts": 1 / (1 - config.eom) / (1 - config.fom), "cmr.dense": 1 / (1 - config.fom)}
    for part, tensor in dense.items():
        is_output = part.startswith("fc2")
        for network, gain in gains.items():
            if f"{network}.{part}" in new:
                new[f"{network}.{part}"].copy_(tensor.float() * (gain if is_output else 1))
        if is_output and config.shared_experts:
            new[f"shared.{part}"].zero_()
    weights.update((f"{name}.moe_layer.{key}", tensor) for key, tensor in new.items())


def keep_experts(weights: Weights, name: str, kept: Tensor, scratch: Path) -> None:
    for key in filter(weights.__contains__, (f"{name}.moe_layer.{part}" for part in PER_EXPERT)):
        weights[key] = stacked((weights[key][expert] for expert in kept.tolist()), scratch)
        if key.endswith("share"):
            weights[key] = weights[key] / weights[key].sum().clamp_min(1e-12)


def undo_renormalisation(weights: Weights, name: str, mass: float, top_k: int) -> None:
    """A softmax over the kept experts is the old one over `mass`, a constant for a fixed route."""
    factors = {"router.balance.bias": 1 / mass}
    if top_k == 1:  # Otherwise the chosen weights sum to 1 either way.
        factors |= {"experts.fc2.weight": mass, "experts.fc2.bias": mass}
    for part, factor in factors.items():
        if (key := f"{name}.moe_layer.{part}") in weights:
            weights[key] = weights[key] * factor
