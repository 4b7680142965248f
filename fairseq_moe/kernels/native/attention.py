"""Attention that reads only the keys that a query may see."""

import numpy as np
from torch import Tensor

from fairseq_moe.kernels.native.kernel import (
    Bools1,
    Bools3,
    Floats3,
    Floats4,
    Ints1,
    Ints2,
    Kernel,
    helper,
)
from fairseq_moe.kernels.native.launching import CURRENT, is_idle, launch, new
from fairseq_moe.kernels.native.vectors import LANES, exponentiate, load, save, total, vector


def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout_rate: float
) -> Tensor:
    assert not dropout_rate
    query, key, value = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
    mask = CURRENT.idle[:0].view(0, 0, 0) if visible is None else visible[:, 0].contiguous()
    out, work = new(*query.shape), 8 * query.numel() * key.size(1)
    launch(_attend, len(query) * query.size(1), work, CURRENT.idle, query, key, value, mask, out)
    return out.transpose(1, 2)


@Kernel
def _attend(
    start: int,
    stop: int,
    idle: Bools1,
    query: Floats4,
    key: Floats4,
    value: Floats4,
    visible: Bools3,
    out: Floats4,
) -> None:
    """Over the queries. The tensors are (B, L, H, d)."""
    sentences, queries, heads, width = query.shape
    slots, scale = np.empty(key.shape[1] + 3, np.int64), np.float32(width**-0.5)
    scores, shares = np.empty((heads, len(slots)), np.float32), np.empty(heads, np.float32)
    for row in range(start, stop):
        if is_idle(idle, row, sentences * queries):
            continue
        sentence, place = divmod(row, queries)
        keys, values, asking = key[sentence], value[sentence], query[sentence, place]
        count = _list_slots(visible, sentence, place, slots)
        for n in range(0, count, 4):  # Four at a time, so that their sums overlap.
            a, b, c, d = slots[n], slots[n + 1], slots[n + 2], slots[n + 3]
            for head in range(heads):
                sums = vector(0), vector(0), vector(0), vector(0)
                for column in range(0, width, LANES):
                    x = load(asking, (head, column), 0) * scale
                    sums = (
                        sums[0] + x * load(keys, (a, head, column), 0),
                        sums[1] + x * load(keys, (b, head, column), 0),
                        sums[2] + x * load(keys, (c, head, column), 0),
                        sums[3] + x * load(keys, (d, head, column), 0),
                    )
                own = scores[head, n:]
                own[0], own[1], own[2], own[3] = (
                    total(sums[0]),
                    total(sums[1]),
                    total(sums[2]),
                    total(sums[3]),
                )
        for head in range(heads):
            shares[head] = np.float32(1) / exponentiate(scores[head, :count])
        for head in range(heads):
            for column in range(0, width, 2 * LANES):
                left = right = vector(0)
                for n in range(count):
                    slot, weight = slots[n], scores[head, n]
                    left = left + load(values, (slot, head, column), 0) * weight
                    right = right + load(values, (slot, head, column + LANES), 0) * weight
                save(out, (sentence, place, head, column), left * shares[head])
                save(out, (sentence, place, head, column + LANES), right * shares[head])


@helper
def _list_slots(visible: Bools3, sentence: int, place: int, slots: Ints1) -> np.int64:
    """It returns how many are visible, and adds three that may be read."""
    count = np.uint64(0)
    if len(visible):
        mask = visible[sentence, place % visible.shape[1]]
        for slot in range(len(mask)):
            slots[count] = slot
            count += np.uint64(mask[slot])
    else:
        count = np.uint64(len(slots) - 3)
        for slot in range(len(slots)):
            slots[slot] = slot
    end = np.int64(count)
    slots[end] = slots[end + 1] = slots[end + 2] = 0
    return end


def store(slots: Tensor, positions: Tensor, new_rows: Tensor) -> None:
    rows = new_rows.contiguous().flatten(2)
    launch(_store, len(rows), 0, CURRENT.idle, slots.flatten(3), positions, rows)


@Kernel
def _store(
    start: int, stop: int, idle: Bools1, slots: Floats4, positions: Ints2, rows: Floats3
) -> None:
    sentences, beams, width = rows.shape
    for sentence in range(start, stop):
        for beam in range(beams):
            if not is_idle(idle, sentence * beams + beam, sentences * beams):
                for column in range(0, width, LANES):
                    slot = sentence, positions[sentence, beam], beam, column
                    save(slots, slot, load(rows, (sentence, beam, column), 0))
