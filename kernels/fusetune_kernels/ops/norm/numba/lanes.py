"""Vector loads and stores for the norms, which do not care in which lane an element sits.

A 32-bit word holds two bf16 values, and a shift and a mask part them with no shuffle. So where x is bf16, each GROUP
of elements is held as its even ones and then its odd ones. An `order` argument is a pointer to x. The float32
rows that a task keeps (weights, sums of gradients) stay in that order, and take the plain `load` and `store`.
"""

from typing import Any

from llvmlite import ir
from numba import types

from fusetune_kernels.backends.numba.pointers import (
    F32,
    I16,
    I32,
    constant,
    emit,
    narrow,
    native,
    round_bf16_bits,
    widen,
)
from fusetune_kernels.backends.numba.simd import lanewise, load_bits, shuffle, store_bits
from fusetune_kernels.backends.numba.target import REGISTER_BYTES

GROUP = REGISTER_BYTES // 2  # the bf16 values in one register


def _parted(order: Any, lanes: int) -> list[int] | None:
    """The element in each lane, or None if they are in order."""
    if order.element != "bf16" or lanes % GROUP:
        return None
    return [group + i for group in range(0, lanes, GROUP) for odd in (0, 1) for i in range(odd, GROUP, 2)]


@native
def fetch(_: Any, p: Any, like: Any, order: Any) -> Any:
    elements, half = _parted(order, like.lanes), like.lanes // 2

    def body(b: Any, at: Any, *_: Any) -> Any:
        raw = load_bits(b, at, p, like.lanes)
        if elements is None or p.element != "bf16":
            values = widen(b, raw, p.element)
            return values if elements is None else shuffle(b, values, values, elements)
        words = b.bitcast(raw, ir.VectorType(I32, half))
        even, odd = b.shl(words, constant(I32, 16, words)), b.and_(words, constant(I32, -0x10000, words))
        return b.bitcast(shuffle(b, even, odd, [i // 2 + i % 2 * half for i in elements]), like.llvm)

    return emit(like(p, like, order), body)


@native
def deposit(_: Any, p: Any, v: Any, order: Any, streaming: Any) -> Any:
    """A NaN must come from bf16 values, from arithmetic or from `plain_nan`: any other could round to a number."""
    elements = _parted(order, v.lanes)

    def body(b: Any, at: Any, values: Any, _: Any, flag: Any) -> None:
        if elements is None:
            store_bits(b, at, p, narrow(b, values, p.element), flag)
            return
        lanes = [elements.index(i) for i in range(v.lanes)]
        if p.element != "bf16":
            store_bits(b, at, p, narrow(b, shuffle(b, values, values, lanes), p.element), flag)
            return
        bits, halves = round_bf16_bits(b, values, any_nan=False), ir.VectorType(I16, v.lanes)
        even, odd = (shuffle(b, bits, bits, lanes[first::2]) for first in (0, 1))
        even, odd = b.bitcast(b.lshr(even, constant(I32, 16, even)), halves), b.bitcast(odd, halves)
        store_bits(b, at, p, shuffle(b, even, odd, [i + i % 2 * v.lanes for i in range(v.lanes)]), flag)

    return emit(types.none(p, v, order, types.boolean), body)


@native
def plain_nan(_: Any, v: Any) -> Any:
    """`v`, with no payload in its NaNs."""
    return lanewise(lambda b, x: b.select(b.fcmp_unordered("uno", x, x), constant(F32, float("nan"), x), x), v)
