"""Two ways to carry tokens (T, D) to their experts and combine the results (T, D)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_moe.kernels.dtypes import einsum
from fairseq_moe.kernels.permute import Permutation
from fairseq_moe.moe.capacity import queue_positions
from fairseq_moe.moe.experts import Experts
from fairseq_moe.moe.record import Routing, count_by_expert

# The one-hot masks are quadratic in the size of a group, and so linear in the batch.
EINSUM_GROUP_SIZE = 128


def sorted_dispatch(tokens: Tensor, routing: Routing, experts: Experts) -> Tensor:
    """Sort the choices by expert, so that each expert reads one run of rows."""
    assignments, count = routing.assignments, routing.expert_count
    # Under expert choice most of the (T, E) assignments are empty, and must not get a row each.
    sparse = assignments.size(1) < count or routing.padding is not None
    if experts.is_local and (
        torch.compiler.is_compiling() or (sparse and experts.is_fused(tokens))
    ):
        permutation = Permutation.sorting(assignments)
        outputs = experts.fused(tokens, permutation.ends(count), permutation)
    else:
        sizes = count_by_expert(assignments.flatten(), count).tolist()
        permutation = Permutation.sorting(assignments, sum(sizes))
        outputs = experts(permutation.spread(tokens), sizes)
    return permutation.combine(outputs, routing.weights)


def einsum_dispatch(tokens: Tensor, routing: Routing, experts: Experts) -> Tensor:
    """GShard's one-hot dispatch: b groups of n tokens, e experts with c slots in each group."""
    token_count, expert_count = len(tokens), routing.expert_count
    group_size = max(1, min(token_count, EINSUM_GROUP_SIZE))

    def in_groups(per_token: Tensor, filler: int) -> Tensor:
        filled = F.pad(per_token, (0, 0, 0, -token_count % group_size), value=filler)
        return filled.unflatten(0, (-1, group_size))

    assignments = in_groups(routing.assignments, expert_count)
    taken = assignments < expert_count
    positions = queue_positions(assignments.flatten(1)).view_as(assignments) * taken
    slots = int(positions.max()) + 1 if token_count else 1
    cells = (assignments * slots + positions) * taken

    def mask(values: Tensor) -> Tensor:
        # In the activations' dtype: an fp32 mask fails against fp16 tokens.
        empty = tokens.new_zeros(len(cells), group_size, expert_count * slots)
        filled = empty.scatter_add(-1, cells, values.to(tokens.dtype))
        return filled.unflatten(-1, (expert_count, slots))

    # A mask's zeros would carry one row's NaN to its whole group, so such rows travel as zeros.
    grouped, bad_tokens = _without_bad_rows(in_groups(tokens, 0))
    inputs = einsum("bnd,bnec->ebcd", grouped, mask(taken))
    outputs = experts(inputs.flatten(0, 2), [len(cells) * slots] * expert_count).view(inputs.shape)
    outputs, bad_slots = _without_bad_rows(outputs)
    combined = einsum("ebcd,bnec->bnd", outputs, mask(in_groups(routing.weights, 0)))
    bad_choices = bad_slots.transpose(0, 1).flatten(1).gather(1, cells.flatten(1)).view_as(cells)
    bad = (bad_tokens | bad_choices) & taken
    combined = combined + combined.new_zeros(()).where(~bad.any(-1, keepdim=True), math.nan)
    return combined.flatten(0, 1)[:token_count]


def _without_bad_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """(..., D) -> the same with zeros for each row that is not finite, and those rows (..., 1)."""
    bad = ~rows.isfinite().all(-1, keepdim=True)
    return rows.masked_fill(bad, 0), bad


DISPATCHES = {"auto": sorted_dispatch, "sorted": sorted_dispatch, "einsum": einsum_dispatch}
