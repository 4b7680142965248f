"""The default router's decision, and the way through the experts."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_moe.kernels.gpu.attention import SMALLEST_TILE
from fairseq_moe.kernels.grouped_triton import product

MOST_EXPERTS = 256  # For `route`, whose tile must fit in the shared memory of a small GPU.


def route(tokens: Tensor, weight: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `logits`, `probabilities`, `choices` and `weights` of a softmax router."""
    (count, width), experts = tokens.shape, len(weight)
    logits, probabilities, weights = (
        tokens.new_empty(count, columns, dtype=torch.float32)
        for columns in (experts, experts, top_k)
    )
    choices = torch.empty_like(weights, dtype=torch.int64)
    block = max(SMALLEST_TILE, triton.next_power_of_2(experts))
    route_kernel[(triton.cdiv(count, SMALLEST_TILE),)](
        tokens.contiguous(), weight, logits, probabilities, choices, weights, count,
        WIDTH=width, EXPERTS=experts, TOP_K=top_k, TOKENS=SMALLEST_TILE, BLOCK=block,
        INNER=max(SMALLEST_TILE, 2048 // block), num_stages=3 if block < 256 else 1,
    )  # fmt: skip
    return logits, probabilities, choices, weights


@triton.jit(do_not_specialize=["count"])
def route_kernel(
    tokens, weight, logits, probabilities, choices, weights, count,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    experts = tl.arange(0, BLOCK)[None, :]
    scores = tl.zeros((TOKENS, BLOCK), tl.float32)
    for first in range(0, WIDTH, INNER):  # Products of half-precision numbers are exact in fp32.
        k = first + tl.arange(0, INNER)
        inside = (rows < count)[:, None] & (k < WIDTH)[None, :]
        left = tl.load(tokens + rows[:, None] * WIDTH + k[None, :], inside, 0)
        inside = (k < WIDTH)[:, None] & (experts < EXPERTS)
        right = tl.load(weight + experts * WIDTH + k[:, None], inside, 0)
        scores = tl.dot(left, right, scores, input_precision="ieee")
    cells, real = rows[:, None] * EXPERTS + experts, (rows < count)[:, None] & (experts < EXPERTS)
    tl.store(logits + cells, scores, real)
    scores = tl.where(experts < EXPERTS, scores, float("-inf"))
    shares = tl.exp(scores - tl.max(scores, 1)[:, None])
    shares /= tl.sum(shares, 1)[:, None]
    tl.store(probabilities + cells, shares, real)

    ranks = tl.full((TOKENS, BLOCK), TOP_K, tl.int32)
    for rank in range(TOP_K):
        order = tl.where((ranks == TOP_K) & (experts < EXPERTS), tl.maximum(shares, 0), -1)
        ranks = tl.where(experts == tl.argmax(order, 1)[:, None], rank, ranks)
    if TOP_K > 1:
        shares /= tl.sum(tl.where(ranks < TOP_K, shares, 0), 1)[:, None]
    cells, chosen = rows[:, None] * TOP_K + ranks, real & (ranks < TOP_K)
    tl.store(choices + cells, experts, chosen)
    tl.store(weights + cells, shares, chosen)


def sorted_dispatch(tokens: Tensor, routing: Any, experts: Any) -> Tensor:
    (count, width), top_k = tokens.shape, routing.assignments.size(1)
    token_of_row, row_of_choice = routing.assignments.new_empty(2, count * top_k)
    ends = token_of_row.new_empty(routing.expert_count + 1, dtype=torch.int32)
    sorting_kernel[(len(ends),)](
        routing.assignments.contiguous(), routing.padding, token_of_row, row_of_choice, ends,
        count * top_k, EXPERTS=routing.expert_count, TOP_K=top_k, BLOCK=2048, num_warps=8,
    )  # fmt: skip
    fc1, fc2, out = experts.fc1, experts.fc2, tokens.new_empty(count, width)
    hidden = product(tokens.contiguous(), token_of_row, fc1.weight.mT, fc1.bias, ends)
    rows = product(experts.activation(hidden), None, fc2.weight.mT, fc2.bias, ends)
    combine_kernel[(count,)](
        rows, row_of_choice, routing.weights.contiguous(), out,
        WIDTH=width, TOP_K=top_k, BLOCK=triton.next_power_of_2(width), num_warps=2,
    )  # fmt: skip
    return out


@triton.jit
def _experts_of(assignments, padding, choice, count, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Padding has no expert, and what lies past the end sorts after that."""
    experts = tl.load(assignments + choice, choice < count, EXPERTS + 1)
    if padding is not None:
        experts = tl.where(tl.load(padding + choice // TOP_K, choice < count, 0), EXPERTS, experts)
    return experts


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["row_of_choice"])
def sorting_kernel(
    assignments, padding, token_of_row, row_of_choice, ends, count,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each expert counts the choices of those before it, and then numbers its own."""
    expert, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        earlier += _experts_of(assignments, padding, choice, count, EXPERTS, TOP_K) < expert
    end = tl.sum(earlier, 0)
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        own = _experts_of(assignments, padding, choice, count, EXPERTS, TOP_K) == expert
        rows = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(token_of_row + rows, choice // TOP_K, own)
        tl.store(row_of_choice + choice, rows, own)
        end += tl.sum(own.to(tl.int32), 0)
    tl.store(ends + expert, end)


@triton.jit(do_not_specialize_on_alignment=["row_of_choice"])
def combine_kernel(
    rows, row_of_choice, weights, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mixed = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        row = tl.load(row_of_choice + token * TOP_K + rank)
        values = tl.load(rows + row * WIDTH + columns, columns < WIDTH, 0)
        mixed += values * tl.load(weights + token * TOP_K + rank)
    tl.store(out + token * WIDTH + columns, mixed, columns < WIDTH)
