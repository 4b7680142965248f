"""`RowLosses` in one launch, which reads the logits twice and writes them once."""

import triton
import triton.language as tl
from torch import Tensor


def row_losses(
    logits: Tensor,
    words: Tensor,
    out: Tensor,
    confidence: float,
    consistency: float,
    count_correct: bool,
    with_gradient: bool,
) -> None:
    """It always counts what is correct, as that costs nothing."""
    passes = 2 if consistency else 1
    row_losses_kernel[(len(logits) // passes,)](
        logits, words.contiguous(), out, out.stride(0), logits.size(1), confidence, consistency,
        int(with_gradient), PASSES=passes, BLOCK=2048, num_warps=4,
    )  # fmt: skip


@triton.jit
def _load(logits, row, columns, size):
    values = tl.load(logits + row * size + columns, columns < size, 0).to(tl.float32)
    return tl.where(columns < size, values, -1e30)


@triton.jit
def _score(logits, row, words, out, stride, size, PASSES: tl.constexpr, BLOCK: tl.constexpr):
    """Writes a row's results, and returns its normaliser and its mean gap."""
    peak, total, gap, best = -1e30, 0.0, 0.0, tl.zeros((), tl.int32)
    for first in range(0, size, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = _load(logits, row, columns, size)
        top, place = tl.max(values, 0, return_indices=True)
        best = tl.where(top > peak, first + place, best)
        before, peak = peak, tl.maximum(peak, top)
        weights, fading = tl.exp(values - peak), tl.exp(before - peak)
        total = total * fading + tl.sum(weights, 0)
        if PASSES == 2:
            gaps = values - _load(logits, row ^ 1, columns, size)
            gap = gap * fading + tl.sum(weights * gaps, 0)
    normaliser, word = peak + tl.log(total), tl.load(words + row)
    tl.store(out + row, normaliser)
    tl.store(out + stride + row, normaliser - tl.load(logits + row * size + word).to(tl.float32))
    tl.store(out + 2 * stride + row, (best == word).to(tl.float32))
    tl.store(out + 3 * stride + row, gap / total)
    return normaliser, gap / total


@triton.jit
def _store(logits, row, columns, size, gradient, words, confidence):
    gradient -= tl.where(columns == tl.load(words + row), confidence, 0)
    tl.store(logits + row * size + columns, gradient, columns < size)


@triton.jit(do_not_specialize=["stride", "with_gradient"])
def row_losses_kernel(
    logits, words, out, stride, size, confidence, consistency, with_gradient,
    PASSES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * PASSES
    normaliser, mean_gap = _score(logits, row, words, out, stride, size, PASSES, BLOCK)
    if PASSES == 2:
        other_normaliser, other_gap = _score(logits, row + 1, words, out, stride, size, 2, BLOCK)
    tl.debug_barrier()  # All threads have read the right word's logit, which one will overwrite.
    for first in range(0, size * with_gradient, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = _load(logits, row, columns, size)
        p = tl.exp(values - normaliser)
        gradient = p
        if PASSES == 2:
            others = _load(logits, row + 1, columns, size)
            q, gaps = tl.exp(others - other_normaliser), values - others
            gradient += consistency * (p * (1 + gaps - mean_gap) - q)
            other_gradient = q + consistency * (q * (1 - gaps - other_gap) - p)
            _store(logits, row + 1, columns, size, other_gradient, words, confidence)
        _store(logits, row, columns, size, gradient, words, confidence)
