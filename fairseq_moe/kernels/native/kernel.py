"""Compiles a function to machine code that reads its arguments from a list of integers.

So every kernel is called alike, and a run of them needs no Python in between.
"""

import ctypes
import hashlib
import logging
import struct
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any

import numba
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

# A kernel's annotations: contiguous tensors by dtype and number of axes, `int` and `float`.
Floats1 = Annotated[NDArray, "float32", 1]
Floats2 = Annotated[NDArray, "float32", 2]
Floats3 = Annotated[NDArray, "float32", 3]
Floats4 = Annotated[NDArray, "float32", 4]
Ints1 = Annotated[NDArray, "int64", 1]
Ints2 = Annotated[NDArray, "int64", 2]
Ints3 = Annotated[NDArray, "int64", 3]
Bools1 = Annotated[NDArray, "bool", 1]
Bools2 = Annotated[NDArray, "bool", 2]
Bools3 = Annotated[NDArray, "bool", 3]

ENTRY = types.void(types.CPointer(types.int64), types.int64, types.int64)
# Numba's cache would notice a change to this file alone.
SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
VERSION = hashlib.sha256(SOURCES).hexdigest()
_FORMATS = {"int": "q", "float": "d"}

# For a function that kernels call. It counts no references, and so may not allocate.
helper = register_jitable(forceinline=True, error_model="numpy", _nrt=False)


class Kernel:
    """Of a function whose first two arguments, `start` and `stop`, bound its share of a loop."""

    def __init__(self, function: Callable[..., None]) -> None:
        # The cache's key holds the function as pickled, which is by name if it can be found.
        self.function = function
        function.__qualname__ += ".function"
        annotations = list(function.__annotations__.values())[2:-1]
        self._kinds = [getattr(kind, "__metadata__", (kind.__name__, 0)) for kind in annotations]
        self._dtypes = [getattr(torch, name) for name, _ in self._kinds]

    def encode(self, arguments: tuple) -> list[int]:
        numbers: list[int] = []
        for value, dtype, (name, axes) in zip(arguments, self._dtypes, self._kinds, strict=True):
            if not axes:
                numbers += struct.unpack("q", struct.pack(_FORMATS[name], value))
            elif value.dtype is dtype and value.dim() == axes and value.is_contiguous():
                numbers += value.data_ptr(), *value.shape
            else:
                raise TypeError(f"{self.function.__name__} needs contiguous {axes}-d {name}")
        return numbers

    @cached_property
    def _compiled(self) -> Any:
        name, version = self.function.__name__, VERSION
        described = " ".join(f"{dtype}:{axes}" for dtype, axes in self._kinds)
        function = register_jitable(error_model="numpy")(self.function)

        def entry(numbers: Any, start: int, stop: int) -> None:
            function(start, stop, *_decode(numbers, described, version))

        entry.__qualname__ = name
        try:
            return numba.cfunc(ENTRY, cache=True)(entry)
        except (RuntimeError, OSError):  # There is no folder to write to, or the disk is full.
            compiled = numba.cfunc(ENTRY)(entry)
        _warn_of_no_cache()
        return compiled

    @cached_property
    def address(self) -> int:
        return self._compiled.address

    @cached_property
    def run(self) -> Callable[[int, int, int], None]:
        """Takes the address of the encoded arguments, and lets other threads run meanwhile."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self.address)


@cache
def _warn_of_no_cache() -> None:
    logging.getLogger(__name__).warning(
        "warning: the compiled kernels cannot be kept, so each run compiles them; "
        "set NUMBA_CACHE_DIR to a folder that can be written."
    )


@intrinsic(prefer_literal=True)
def _decode(_: Any, numbers: Any, described: Any, version: Any) -> Any:
    """The reverse of `Kernel.encode`."""
    named = {"int": types.int64, "float": types.float64, "bool": types.boolean}
    kinds = []
    for name, axes in (word.split(":") for word in described.literal_value.split()):
        element = named.get(name) or getattr(types, name)
        kinds.append(types.Array(element, int(axes), "C") if int(axes) else element)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stream = (builder.load(cgutils.gep(builder, values[0], index)) for index in range(1000))

        def read(kind: Any) -> Any:
            if not isinstance(kind, types.Array):
                return builder.bitcast(next(stream), context.get_value_type(kind))
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(next(stream), array.data.type)
            shape = [next(stream) for _ in range(kind.ndim)]
            size = context.get_abi_sizeof(context.get_data_type(kind.dtype))
            strides = [context.get_constant(types.intp, size)]
            for length in reversed(shape[1:]):
                strides.insert(0, builder.mul(strides[0], length))
            return populate_array(array, data, shape, strides, size, None)._getvalue()

        return context.make_tuple(builder, signature.return_type, list(map(read, kinds)))

    return types.Tuple(kinds)(numbers, described, version), generate
