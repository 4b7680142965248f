"""The innermost loop of a matrix product: a few rows times one panel, with the sums in registers.

A panel is `PANEL` columns of a matrix, stored row by row. Its elements and the input's are 32 bits:
one float, or four int8 that follow each other in the sum.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from fairseq_moe.kernels.native.vectors import F32, I32, I64, call, repeated

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
# Floats in a register, and registers in a panel's row. The sums take three quarters of all registers.
WIDTH, REGISTERS = (16, 4) if "+avx512f" in _FEATURES else (8, 2)
VNNI = ("+avx512vnni" if WIDTH == 16 else "+avxvnni") in _FEATURES
# AVX2 adds pairs of products in 16 bits, which 8-bit weights would overflow.
ADDS_PAIRS = WIDTH == 8 and "+avx2" in _FEATURES and not VNNI
LARGEST_WEIGHT = 63 if ADDS_PAIRS else 127
ROWS, PANEL = 6, WIDTH * REGISTERS
CACHE_LINE = 64

WORDS, FLOATS = ir.VectorType(I32, WIDTH), ir.VectorType(F32, WIDTH)
BYTES = ir.VectorType(ir.IntType(8), 4 * WIDTH)


def _add_floats(builder, sums, inputs, weights):
    operands = (builder.bitcast(words, FLOATS) for words in (inputs, weights, sums))
    return builder.bitcast(call(builder, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, *operands), WORDS)


def _add_bytes(builder, sums, inputs, weights):
    """The inputs are unsigned."""
    if VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * WIDTH}"
        return call(builder, name, WORDS, sums, inputs, weights)
    shorts, longs = (ir.VectorType(ir.IntType(bits), 2 * WIDTH) for bits in (16, 32))
    if ADDS_PAIRS:
        operands = (builder.bitcast(words, BYTES) for words in (inputs, weights))
        pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, *operands)
        ones = ir.Constant(shorts, [1] * shorts.count)
        return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", WORDS, pairs, ones))
    # As pairs of 16-bit products, which most processors add in one instruction.
    inputs, weights = (builder.bitcast(words, shorts) for words in (inputs, weights))
    eight = ir.Constant(shorts, [8] * shorts.count)
    for x, w in ((inputs, weights), (builder.shl(inputs, eight), builder.shl(weights, eight))):
        x, w = builder.lshr(x, eight), builder.ashr(w, eight)
        products = builder.mul(builder.sext(x, longs), builder.sext(w, longs))
        even, odd = (
            builder.shuffle_vector(products, products, WORDS(list(range(first, longs.count, 2))))
            for first in (0, 1)
        )
        sums = builder.add(sums, builder.add(even, odd))
    return sums


def _generate(builder, count, is_int8, rows, panel, depth, ahead, out):
    def pointer(address, kind):
        return builder.inttoptr(address, kind.as_pointer())

    def element(base, index):
        return builder.load(builder.gep(base, [index]), align=4)

    def panel_row(index):
        first = builder.mul(index, I64(REGISTERS))
        return [
            element(pointer(panel, WORDS), builder.add(first, I64(n))) for n in range(REGISTERS)
        ]

    inputs = [pointer(element(pointer(rows, I64), I64(row)), I32) for row in range(count)]
    sums = [[cgutils.alloca_once_value(builder, x) for x in panel_row(depth)] for _ in inputs]
    add = _add_bytes if is_int8 else _add_floats
    with cgutils.for_range(builder, depth) as loop:
        later = pointer(builder.add(ahead, builder.mul(loop.index, I64(CACHE_LINE))), I32)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), later, I32(0), I32(2), I32(1))
        weights = panel_row(loop.index)
        for row, totals in zip(inputs, sums, strict=True):
            x = repeated(builder, element(row, loop.index), WIDTH)
            for weight, total in zip(weights, totals, strict=True):
                builder.store(add(builder, builder.load(total), x, weight), total)
    for index, total in enumerate(total for totals in sums for total in totals):
        value = (builder.sitofp if is_int8 else builder.bitcast)(builder.load(total), FLOATS)
        builder.store(value, builder.gep(pointer(out, FLOATS), [I64(index)]), align=4)


@intrinsic
def multiply_tile(_, count, is_int8, rows, panel, depth, ahead, out):
    """`count` rows of `depth` elements -> `out`, floats (count, PANEL). It is given addresses.

    `rows` lists those of the rows. The panel's extra last row starts the sums. Meanwhile, `depth`
    lines from `ahead` on are fetched into the cache.
    """

    def generate(context, builder, signature, values):
        end = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.shl(values[0], I64(1)), values[1]), end)
        for case in range(2, 2 * ROWS + 2):
            switch.add_case(I64(case), block := builder.append_basic_block())
            builder.position_at_end(block)
            _generate(builder, *divmod(case, 2), *values[2:])
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(*[types.int64] * 7), generate
