"""Sixteen floats as one Numba value, which LLVM fits to any processor's registers.

Numba's own vectoriser gives up on loops as short as one attention head.
"""

import math
import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from fairseq_moe.kernels.native.kernel import helper

LANES = 16
I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, MASK = ir.VectorType(F32, LANES), ir.VectorType(ir.IntType(1), LANES)


class Vector(types.Type):
    def __init__(self):
        super().__init__("Vector")


VECTOR = Vector()
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call(builder, name, result, *arguments, **options):
    """Of a function that LLVM knows by `name`."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **options)


def repeated(builder, scalar, lanes=LANES):
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, lanes), None))


def _operation(result, count, build):
    """`build` takes `count` vectors. A number stands for sixteen of itself."""

    def generate(context, builder, signature, values):
        vectors = [
            value
            if kind is VECTOR
            else repeated(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return build(builder, *vectors)

    unary, binary = lambda _, a: (result(a), generate), lambda _, a, b: (result(a, b), generate)
    return intrinsic(unary if count == 1 else binary)


def _arithmetic(symbol, name):
    function = _operation(VECTOR, 2, lambda b, x, y: getattr(b, name)(x, y, flags=["contract"]))
    overload(symbol)(lambda x, y: (lambda x, y: function(x, y)) if VECTOR in (x, y) else None)


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")


def _total(builder, x):
    return call(builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(-0.0), x, fastmath=["reassoc"])


def _largest(builder, x):
    return call(builder, "llvm.vector.reduce.fmax.v16f32", F32, x, fastmath=["nnan"])


def _any_above(builder, x, y):
    bits = builder.bitcast(builder.fcmp_ordered(">", x, y), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


def _power_of_two(builder, x):
    exponents = builder.fptosi(x, ir.VectorType(I32, LANES))
    biased = builder.add(exponents, repeated(builder, I32(127)))
    return builder.bitcast(builder.shl(biased, repeated(builder, I32(23))), FLOATS)


vector = _operation(VECTOR, 1, lambda _, x: x)
total = _operation(types.float32, 1, _total)
largest = _operation(types.float32, 1, _largest)
any_above = _operation(types.boolean, 2, _any_above)
# It keeps a NaN of its first argument, and ignores one of its second.
maximum = _operation(VECTOR, 2, lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))
_rounded = _operation(VECTOR, 1, lambda b, x: call(b, "llvm.rint.v16f32", FLOATS, x))
_two_to_the = _operation(VECTOR, 1, _power_of_two)

LOG2_E = 1 / math.log(2)
TAYLOR = tuple(math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1))


@helper
def exp(x):
    """Of numbers up to 0."""
    power = maximum(x * LOG2_E, -100)  # Products of less would soon be slow subnormal numbers.
    whole = _rounded(power)
    rest, series = power - whole, vector(TAYLOR[0])
    for coefficient in TAYLOR[1:]:
        series = series * rest + coefficient
    return series * _two_to_the(whole)


def _locate(context, builder, signature, values):
    """An element's address, whether its row has a whole vector left, and which lanes it has."""
    kind, index_kind = signature.args[:2]
    array, is_tuple = context.make_array(kind)(context, builder, values[0]), kind.ndim > 1
    index = cgutils.unpack_tuple(builder, values[1]) if is_tuple else [values[1]]
    assert kind.dtype == types.float32 and kind.ndim == len(index), (kind, index_kind)
    address = cgutils.get_item_pointer(context, builder, kind, array, index)
    left = builder.sub(builder.extract_value(array.shape, kind.ndim - 1), index[-1])
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    mask = builder.icmp_signed("<", lanes, repeated(builder, builder.trunc(left, I32)))
    whole = builder.icmp_signed(">=", left, I64(LANES))
    return builder.bitcast(address, FLOATS.as_pointer()), whole, mask


@intrinsic
def load(_, array, index, filler):
    """The elements from `index` on, with `filler` past the end of their row."""

    def generate(context, builder, signature, values):
        address, whole, mask = _locate(context, builder, signature, values)
        result = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                builder.store(builder.load(address, align=4), result)
            with masked:
                rest = repeated(builder, context.cast(builder, values[2], filler, types.float32))
                name = "llvm.masked.load.v16f32.p0"
                builder.store(call(builder, name, FLOATS, address, I32(4), mask, rest), result)
        return builder.load(result)

    return VECTOR(array, index, filler), generate


@intrinsic
def save(_, array, index, value):
    """Write from `index` on, but not past the end of its row."""

    def generate(context, builder, signature, values):
        address, whole, mask = _locate(context, builder, signature, values)
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                builder.store(values[2], address, align=4)
            with masked:
                name = "llvm.masked.store.v16f32.p0"
                call(builder, name, ir.VoidType(), values[2], address, I32(4), mask)

    return types.void(array, index, VECTOR), generate


@helper
def largest_of(row):
    """It ignores NaN."""
    best = vector(-math.inf)
    for start in range(0, len(row), LANES):
        best = maximum(best, load(row, start, -math.inf))
    return largest(best)


@helper
def exponentiate(row):
    """The numerators of a softmax, in place. It returns their sum."""
    peak, sums = largest_of(row), vector(0)
    for start in range(0, len(row), LANES):
        powers = exp(load(row, start, -math.inf) - peak)
        save(row, start, powers)
        sums = sums + powers
    return total(sums)


@helper
def dot(left, right):
    sums = vector(0)
    for start in range(0, len(left), LANES):
        sums = sums + load(left, start, 0) * load(right, start, 0)
    return total(sums)
