"""A quicker rotation for bf16 and fp16, with the same bits. Most of the plain one's time goes on rounding.

Here a multiply-add rounds. For bf16, 65535 * p rounds in float32 where p would in bf16, and taking that from 65536 * p
leaves p rounded. For fp16, p is added to a power of two that leaves it only fp16's digits, which is then taken away.

Neither is right near overflow, or keeps the sign of a zero, and the first is wrong for subnormals. So the tables must
be about as large as cosines, and a head with any value outside a wide range must be done again in the plain way.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from fusetune_kernels.backends.numba import bf16, target
from fusetune_kernels.backends.numba.pointers import F32, I16, I32, constant, emit, narrow, native, widen
from fusetune_kernels.backends.numba.simd import Vector, call_llvm, load_bits, shuffle, store_bits

STEP = target.REGISTER_BYTES // 2  # the channels in one register
WORDS = STEP // 2
_FLOATS, _WORDS, _HALVES = ir.VectorType(F32, STEP), ir.VectorType(I32, STEP), ir.VectorType(I16, STEP)
_PARTED = [*range(0, STEP, 2), *range(1, STEP, 2)]  # bf16 widens to this order with no shuffle
_RANGES = {"bf16": (64 << 7, 191 << 7), "fp16": (1 << 6, 30 << 10)}  # as bits: 2**-63 to 2**64, and 2**-18 to 2**15
_LEAST_FACTOR, _MOST_FACTOR = 2.0**-6, 2.0


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call_llvm(b, "llvm.fma", x, constant(F32, y, x) if isinstance(y, float) else y, z)


def _larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.icmp_unsigned("<", x, y), y, x)


@native
def prepare_step(_: Any, to: Any, of: Any, rot: Any, order: Any) -> Any:
    """Copies a step of the rows C and S as `rotate_step` reads them. Returns False if it must not use them."""

    def body(b: Any, target_at: Any, source_at: Any, apart: Any, _: Any) -> Any:
        sizes = []
        for offset in (apart.type(0), apart):
            factors = load_bits(b, b.gep(source_at, [offset]), of, STEP)
            sizes.append(b.bitcast(call_llvm(b, "llvm.fabs", factors), _WORDS))
            if order.element == "bf16":
                factors = b.fmul(shuffle(b, factors, factors, _PARTED), constant(F32, 65536.0, factors))
            store_bits(b, b.gep(target_at, [offset]), to, factors)
        size, mask = b.bitcast(_larger(b, *sizes), _FLOATS), ir.IntType(STEP)
        above = b.fcmp_ordered(">=", size, constant(F32, _LEAST_FACTOR, size))
        below = b.fcmp_ordered("<=", size, constant(F32, _MOST_FACTOR, size))
        return b.icmp_unsigned("==", b.bitcast(b.and_(above, below), mask), mask(-1))

    return emit(types.boolean(to, of, types.int64, order), body)


def _widen(b: Any, raw: Any, dtype: str) -> Any:
    if dtype != "bf16":
        return widen(b, raw, dtype)
    words = b.bitcast(raw, ir.VectorType(I32, WORDS))
    even, odd = b.shl(words, constant(I32, 16, words)), b.and_(words, constant(I32, -0x10000, words))
    return b.bitcast(shuffle(b, even, odd, list(range(STEP))), _FLOATS)


def _product(b: Any, x: Any, factor: Any, dtype: str) -> Any:
    if dtype == "bf16":  # the factor is 65536 times too large, and x times 65535 is exact
        return _fma(b, x, factor, b.fneg(b.fmul(b.fmul(x, constant(F32, 65535 / 65536, x)), factor)))
    exact = b.fmul(x, factor)
    power = b.and_(b.bitcast(exact, _WORDS), constant(I32, 0x7F800000, x))
    power = b.bitcast(_larger(b, power, constant(I32, (127 - 14) << 23, x)), _FLOATS)
    return _fma(b, power, -1.5 * 2**13, _fma(b, power, 1.5 * 2**13, exact))


def _narrow(b: Any, total: Any, dtype: str) -> Any:
    if dtype != "bf16":
        return narrow(b, total, dtype)
    if target.HAS_BF16 and STEP == 32:  # within the ranges, a sum is zero or normal
        even, odd = (bf16.convert(b, shuffle(b, total, total, list(range(at, at + WORDS)))) for at in (0, WORDS))
        return shuffle(b, even, odd, [_PARTED.index(i) for i in range(STEP)])
    words = b.bitcast(_fma(b, total, 65536.0, b.fneg(b.fmul(total, constant(F32, 65535.0, total)))), _WORDS)
    even, odd = (shuffle(b, words, words, list(range(at, at + WORDS))) for at in (0, WORDS))
    return b.bitcast(b.or_(b.lshr(even, constant(I32, 16, even)), odd), _HALVES)


@native
def rotate_step(_: Any, out: Any, x: Any, c: Any, span: Any, rot: Any, streaming: Any, seen: Any) -> Any:
    """Rotates a step of channels and their partners, which are `span` on, or are their neighbours if that is None.

    `seen` starts as zeros(WORDS), and is returned with these values noted in it for `in_range`.
    """
    dtype, neighbours = x.element, span == types.none

    def body(b: Any, to: Any, of: Any, c_at: Any, apart: Any, s_from: Any, flag: Any, worst: Any) -> Any:
        offsets = [s_from.type(0)] if neighbours else [s_from.type(0), apart]
        raws = [load_bits(b, b.gep(of, [offset]), x, STEP) for offset in offsets]
        owns, worst, product = [_widen(b, raw, dtype) for raw in raws], b.bitcast(worst, _HALVES), partial(_product, b)
        swapped = [i ^ (WORDS if dtype == "bf16" else 1) for i in range(STEP)]
        partners = [shuffle(b, owns[0], owns[0], swapped)] if neighbours else owns[::-1]
        for offset, raw, own, partner in zip(offsets, raws, owns, partners, strict=True):
            cos, sin = (load_bits(b, b.gep(c_at, [at]), c, STEP) for at in (offset, b.add(offset, s_from)))
            total = b.fadd(product(own, cos, dtype), product(partner, sin, dtype))
            store_bits(b, b.gep(to, [offset]), out, _narrow(b, total, dtype), flag)
            worst = _larger(b, worst, b.sub(b.add(raw, raw), constant(I16, 2 * _RANGES[dtype][0], raw)))
        return b.bitcast(worst, seen.llvm)

    signature = Vector(WORDS)(out, x, c, types.none if neighbours else types.int64, types.int64, types.boolean, seen)
    return emit(signature, body if x.bytes == 2 else lambda b, *values: values[-1])


@native
def in_range(_: Any, seen: Any, x: Any) -> Any:
    def body(b: Any, worst: Any, _: Any) -> Any:
        (low, high), mask, worst = _RANGES.get(x.element, (0, 0)), ir.IntType(STEP), b.bitcast(worst, _HALVES)
        outside = b.icmp_unsigned(">=", worst, constant(I16, 2 * (high - low), worst))
        return b.icmp_unsigned("==", b.bitcast(outside, mask), mask(0))

    return emit(types.boolean(seen, x), body)
