"""AVX-512's instructions for bf16. Use them only where `target` says so.

They read a subnormal as zero and write one as zero, so a kernel must first show that none can matter. A *pair* is two
adjacent bf16 values in one 32-bit word, which Numba code holds behind an fp32 pointer.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fusetune_kernels.backends.numba.pointers import F32, I16, I32, constant, emit, native
from fusetune_kernels.backends.numba.simd import lanewise

_FLOATS, _WORDS, _HALVES = (ir.VectorType(each, 16) for each in (F32, I32, I16))
_TINY = (127 - 56) << 7  # from 2**-56 up, the last bit of a product, and so any sum of them but 0, is normal


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """With the integer types of LLVM 15, which later versions still read."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.avx512bf16.{name}.512")
    return builder.call(function, values)


def add_dots(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Adds to each of 16 sums the dot product of two pairs."""
    return _call(builder, "dpbf16ps", _FLOATS, sums, builder.bitcast(a, _WORDS), builder.bitcast(b, _WORDS))


def convert(builder: Any, values: Any) -> Any:
    """16 float32 values to bf16's bits, rounded to nearest even."""
    return _call(builder, "cvtneps2bf16", _HALVES, values)


@native
def pair_up(_: Any, first: Any, second: Any) -> Any:
    """Pairs, from two vectors of values that are exact in bf16."""

    def body(b: Any, x: Any, y: Any) -> Any:
        low, high = (b.bitcast(each, ir.VectorType(I32, first.lanes)) for each in (x, y))
        return b.bitcast(b.or_(b.lshr(low, constant(I32, 16, low)), high), x.type)

    return lanewise(body, first, second)


@native
def any_tiny(_: Any, pairs: Any) -> Any:
    """Whether a value is so near zero, without being zero, that `add_dots` could flush it or its products."""

    def body(b: Any, words: Any) -> Any:
        halves, mask = b.bitcast(words, ir.VectorType(I16, 2 * pairs.lanes)), ir.IntType(2 * pairs.lanes)
        size = b.sub(b.and_(halves, constant(I16, 0x7FFF, halves)), constant(I16, 1, halves))
        tiny = b.icmp_unsigned("<", size, constant(I16, _TINY - 1, halves))
        return b.icmp_unsigned("!=", b.bitcast(tiny, mask), mask(0))

    return emit(types.boolean(pairs), body)
