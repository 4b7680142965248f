"""Reads the checkpoints of Meta's MoE fork: `NAME-shared.pt` beside `NAME-rank-R.pt`."""

from itertools import count
from pathlib import Path
from typing import Any

from fairseq_moe.checkpoints.file import Checkpoint, Weights
from fairseq_moe.checkpoints.foreign import EXPERT, frequency_settings, renamed, stack_experts
from fairseq_moe.errors import InputError

NAMES = {".moe_layer.gate.wg.": ".moe_layer.router.", ".cmr_layer.gate.wg.": ".moe_layer.cmr.gate."}
CARRIED = ("moe_eom", "moe_fom", "cmr_gate_drop")


def read_fork(shared_path: Path, scratch: Path) -> tuple[Checkpoint, dict[str, Any]]:
    """The model with our keys and the fork's settings, and the MoE settings that it has here."""
    if not shared_path.name.endswith("-shared.pt"):
        raise InputError(
            f"{shared_path} is neither a NAME-shared.pt file nor a Hugging Face folder."
        )
    weights = _own_keys(Checkpoint.read(shared_path).weights)
    routers = [key for key in weights if key.endswith(".moe_layer.router.weight")]
    if not routers:
        raise InputError(f"{shared_path} has no MoE layer of Meta's fork.")
    experts = len(weights[routers[0]])

    first = 0
    for rank in count():  # Ranks beyond those that complete the set hold replicas.
        path = shared_path.with_name(shared_path.name.removesuffix("shared.pt") + f"rank-{rank}.pt")
        if not path.is_file():
            raise InputError(f"the shard {path} is missing; it holds expert {first} of {experts}.")
        shard, held = Checkpoint.read(path), set()
        for key, tensor in _own_keys(shard.weights).items():
            if match := EXPERT.fullmatch(key):
                held.add(match[2])
                key = f"{match[1]}.{first + int(match[2])}{match[3]}"
            weights[key] = tensor
        first += len(held)
        if first >= experts:
            break
    weights = stack_experts(weights, experts, scratch)

    uses_cmr = _move_dense_networks_into_cmr(weights)
    theirs = shard.settings()
    settings = frequency_settings(weights) | {key: theirs.get(key) or 0.0 for key in CARRIED}
    settings |= {
        "moe_expert_count": experts,
        "moe_top_k": 1 if theirs.get("moe_top1_expert") else 2,
    }
    return Checkpoint(weights, shard.cfg, shard.card), settings | {"moe_cmr": uses_cmr}


def _own_keys(weights: Weights) -> Weights:
    """CMR repeats each MoE key, and those of its dense network, under `cmr_layer`."""
    renamed_weights = {renamed(key, NAMES): tensor for key, tensor in weights.items()}
    return {key: tensor for key, tensor in renamed_weights.items() if ".cmr_layer." not in key}


def _move_dense_networks_into_cmr(weights: Weights) -> bool:
    gate = ".moe_layer.cmr.gate.weight"
    layers = [key.removesuffix(gate) for key in weights if key.endswith(gate)]
    for key in list(weights):
        layer, _, part = key.partition(".fc")
        if layer in layers:
            weights[f"{layer}.moe_layer.cmr.dense.fc{part}"] = weights.pop(key)[None]
    return bool(layers)
