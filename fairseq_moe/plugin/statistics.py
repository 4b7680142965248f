"""The `moe_*` keys of fairseq's log."""

from itertools import chain
from typing import Any

import torch
from fairseq import metrics
from torch import Tensor

from fairseq_moe.moe.losses import entropy
from fairseq_moe.moe.record import Routing

LOAD = "_moe_load"  # The underscore hides a meter from the log.
FIRST_LOAD = "_moe_first_load"
PER_TOKEN = ("moe_gate_loss", "moe_z_loss", "moe_entropy", "cmr_gate")


@torch.no_grad()
def routing_statistics(
    model: Any, layers: list[str], routings: list[Routing], gate_loss: Tensor, z_loss: Tensor
) -> dict[str, Any]:
    """Sums for one micro-batch, from the stacked routings of the `layers` that ran.

    Their keys, shapes and types do not depend on which those are.
    """
    moe, names = model.config.moe, list(model.moe_layers())
    zero, nothing = torch.zeros_like(gate_loss), gate_loss.new_zeros((), dtype=torch.int64)
    loads = [routing.loads() for routing in routings]
    rows = [dict(zip(layers, chain(*kind), strict=True)) for kind in zip(*loads, strict=True)]
    idle = nothing.expand(moe.expert_count)
    load, first_load = (
        torch.stack([r.get(name, idle) for name in names]) for r in rows or [{}, {}]
    )
    dropped = (
        (r.assignments != r.choices).sum() for r in routings if r.assignments is not r.choices
    )
    log = {
        "moe_tokens": sum((len(r.logits) * r.token_count for r in routings), nothing),
        "moe_gate_loss": gate_loss.detach(),
        "moe_z_loss": z_loss.detach(),
        "moe_entropy": sum(map(entropy, routings), zero),
        "moe_dropped": sum(dropped, nothing),
        LOAD: load,
        FIRST_LOAD: first_load,
    }
    gates = (routing.gate.sum() for routing in routings if routing.gate is not None)
    return log | {"cmr_gate": sum(gates, zero)} if moe.cmr else log


def log_statistics(logging_outputs: list[dict[str, Any]]) -> None:
    def total(key: str) -> Any:
        return sum(log.get(key, 0) for log in logging_outputs)

    if not (tokens := total("moe_tokens")):
        return
    for key in filter(logging_outputs[0].__contains__, PER_TOKEN):
        metrics.log_scalar(key, total(key) / tokens, tokens, priority=30, round=3)
    load = total(LOAD)
    metrics.log_scalar(
        "moe_dropped", total("moe_dropped") / load.sum(), tokens, priority=30, round=4
    )
    for meters in metrics.get_active_aggregators():
        if LOAD in meters and getattr(meters[LOAD].sum, "shape", load.shape) != load.shape:
            meters[LOAD].reset()  # It was counting for another model.
    metrics.log_scalar(LOAD, load)
    metrics.log_derived("moe_max_load", _max_load, priority=31)
    metrics.log_derived("moe_unused", _unused, priority=31)


def _load_of_layers_that_ran(meters: Any) -> Tensor | None:
    load = meters[LOAD].sum
    return load[load.any(1)].double() if torch.is_tensor(load) else None


def _max_load(meters: Any) -> float | None:
    load = _load_of_layers_that_ran(meters)
    return None if load is None else round((load.amax(1) / load.mean(1)).max().item(), 3)


def _unused(meters: Any) -> int | None:
    load = _load_of_layers_that_ran(meters)
    return None if load is None else int((load == 0).sum())
