"""The default router's decision, and the way through the experts."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_moe.kernels.native.kernel import Bools1, Floats2, Ints2, Kernel
from fairseq_moe.kernels.native.launching import CURRENT, is_idle, launch, new
from fairseq_moe.kernels.native.rows import COST
from fairseq_moe.kernels.native.vectors import LANES, dot, exponentiate, load, save, vector

MOST_EXPERTS = math.inf


def route(tokens: Tensor, weight: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `logits`, `probabilities`, `choices` and `weights` of a softmax router."""
    scores, chosen = (len(tokens), len(weight)), (len(tokens), top_k)
    results = new(*scores), new(*scores), new(*chosen, dtype=torch.int64), new(*chosen)
    work = 8 * len(tokens) * weight.numel()
    launch(_route, len(tokens), work, CURRENT.idle, tokens.contiguous(), weight, *results)
    return results


@Kernel
def _route(
    start: int,
    stop: int,
    idle: Bools1,
    tokens: Floats2,
    weight: Floats2,
    logits: Floats2,
    probabilities: Floats2,
    choices: Ints2,
    weights: Floats2,
) -> None:
    experts, top_k = len(weight), choices.shape[1]
    left = np.empty(experts, np.float32)
    for row in range(start, stop):
        if is_idle(idle, row, len(tokens)):
            continue
        for expert in range(experts):
            left[expert] = logits[row, expert] = dot(tokens[row], weight[expert])
        share, chosen = np.float32(1) / exponentiate(left), np.float32(0)
        for expert in range(experts):
            probabilities[row, expert] = left[expert] * share
        for rank in range(top_k):
            best = 0
            for expert in range(1, experts):
                best = expert if left[expert] > left[best] else best
            choices[row, rank], weights[row, rank], left[best] = best, probabilities[row, best], -1
            chosen += weights[row, rank]
        for rank in range(top_k if top_k > 1 else 0):
            weights[row, rank] /= chosen


def sorted_dispatch(tokens: Tensor, routing: Any, experts: Any) -> Tensor:
    """The products gather each expert's rows themselves, so nothing is sorted."""
    assignments = routing.assignments.contiguous()

    def through(linear: Any, x: Tensor) -> Tensor:
        return linear.for_decoding.of(linear.weight).multiply(x, linear.bias, assignments.flatten())

    rows = through(experts.fc2, experts.activation(through(experts.fc1, tokens)))
    out, weights = new(*tokens.shape), routing.weights.contiguous()
    arguments = CURRENT.idle, rows, assignments, routing.expert_count, weights, out
    launch(_combine, len(out), COST * rows.numel(), *arguments)
    return out


@Kernel
def _combine(
    start: int,
    stop: int,
    idle: Bools1,
    rows: Floats2,
    assignments: Ints2,
    expert_count: int,
    weights: Floats2,
    out: Floats2,
) -> None:
    top_k = weights.shape[1]
    for token in range(start, stop):
        if is_idle(idle, token, len(out)):
            continue
        for column in range(0, out.shape[1], LANES):
            mixed = vector(0)
            for rank in range(top_k):
                if assignments[token, rank] < expert_count:
                    values = load(rows, (token * top_k + rank, column), 0)
                    mixed = mixed + values * weights[token, rank]
            save(out, (token, column), mixed)
