"""Attention that reads only the keys that some query may see."""

import triton
import triton.language as tl
from torch import Tensor

SMALLEST_TILE = 16  # Of a product.
SLOTS = 32


def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout_rate: float
) -> Tensor:
    assert not dropout_rate
    query, key, value = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
    (sentences, queries, heads, width), slots = query.shape, key.size(1)
    mask = None if visible is None else visible.expand(sentences, 1, queries, slots)[:, 0]
    out, block = query.new_empty(query.shape), max(SMALLEST_TILE, triton.next_power_of_2(width))
    warps = min(8, max(2, block * query.element_size() // 64))  # With fewer, registers spill.
    attention_kernel[sentences * heads, triton.cdiv(queries, SMALLEST_TILE)](
        query, key, value, mask, out, queries, slots, *((0, 0, 1) if mask is None else mask.stride()),
        HEADS=heads, WIDTH=width, BLOCK=block, QUERIES=SMALLEST_TILE, SLOTS=SLOTS,
        num_warps=warps, num_stages=1,
    )  # fmt: skip
    return out.transpose(1, 2)


@triton.jit(do_not_specialize=["queries", "slots", "sentence_stride", "query_stride"])
def attention_kernel(
    query, key, value, visible, out, queries, slots, sentence_stride, query_stride, slot_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    QUERIES: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """The tensors are (B, L, H, d). The softmax is rescaled as each tile of keys arrives."""
    sentence, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    rows, columns = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, BLOCK)
    own = ((sentence * queries + rows[:, None]) * HEADS + head) * WIDTH + columns[None, :]
    inside = (rows < queries)[:, None] & (columns < WIDTH)[None, :]
    asking = tl.load(query + own, inside, 0)

    peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, BLOCK), tl.float32)
    for first in range(0, slots, SLOTS):
        slot = first + tl.arange(0, SLOTS)
        seen = (rows < queries)[:, None] & (slot < slots)[None, :]
        if visible is not None:
            flags = rows[:, None] * query_stride + slot[None, :] * slot_stride
            seen = tl.load(visible + sentence * sentence_stride + flags, seen, 0) != 0
        needed = tl.max(seen.to(tl.int32), 0)
        if tl.max(needed, 0) > 0:
            cells = ((sentence * slots + slot[:, None]) * HEADS + head) * WIDTH + columns[None, :]
            read = (needed > 0)[:, None] & (columns < WIDTH)[None, :]
            keys, values = tl.load(key + cells, read, 0), tl.load(value + cells, read, 0)
            scores = tl.dot(asking, tl.trans(keys), input_precision="ieee") * WIDTH**-0.5
            scores = tl.where(seen, scores, float("-inf"))
            before, peak = peak, tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp(scores - peak[:, None]), tl.exp(before - peak)
            total = total * fading + tl.sum(weights, 1)
            mixed *= fading[:, None]
            mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
    tl.store(out + own, mixed / tl.where(total == 0, 1, total)[:, None], inside)


def store(slots: Tensor, positions: Tensor, new_rows: Tensor) -> None:
    length, beam, heads, width = slots.shape[1:]
    store_kernel[(positions.numel(),)](
        slots, positions, new_rows.contiguous(), length, beam,
        WIDTH=heads * width, BLOCK=triton.next_power_of_2(heads * width), num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["length", "beam"])
def store_kernel(slots, positions, rows, length, beam, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot = (row // beam * length + tl.load(positions + row)) * beam + row % beam
    values = tl.load(rows + row * WIDTH + columns, columns < WIDTH)
    tl.store(slots + slot * WIDTH + columns, values, columns < WIDTH)
