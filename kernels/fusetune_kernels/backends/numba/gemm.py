"""The innermost step of a blocked float32 matrix product, for Numba code: one tile held in registers."""

import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fusetune_kernels.backends.numba import bf16, target
from fusetune_kernels.backends.numba.pointers import F32, I64, emit, native
from fusetune_kernels.backends.numba.simd import broadcast, call_llvm, load_bits, store_bits

COLUMNS = 16
# Six rows fill AVX2's registers. With AVX-512 they would wait on loads, so two panels of columns share each value of a.
WIDE_TILES = target.REGISTER_BYTES == 64


@native
def multiply_tile(
    _: Any, rows: Any, c: Any, c_step: Any, a: Any, a_row: Any, a_step: Any, b: Any, b_step: Any, depth: Any, add: Any
) -> Any:
    """c[i * c_step + j] = the sum over k < depth of a[i * a_row + k * a_step] * b[k * b_step + j].

    That is for i < rows (a constant up to 6) and j < COLUMNS, on fp32 pointers. With `add`, the sum is added to what c
    held. Constant steps make the best code. With WIDE_TILES, c and b may each be a pair of pointers, and rows up to 8.
    """
    return _tile(rows, c, a, b, _multiply_add, 1)


@native
def dot_tile(
    _: Any, rows: Any, c: Any, c_step: Any, a: Any, a_row: Any, a_step: Any, b: Any, b_step: Any, depth: Any, add: Any
) -> Any:
    """`multiply_tile` where each element of a and b is a pair of bf16 values. It traps without FAST_BF16_DOTS."""
    dots = bf16.add_dots if target.FAST_BF16_DOTS else _trap
    return _tile(rows, c, a, b, dots, 2)  # six sums alone would wait for one another


def _trap(builder: Any, sums: Any, *_: Any) -> Any:
    builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.trap"), [])
    return sums


def _multiply_add(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    return call_llvm(builder, "llvm.fmuladd", x, y, sums)


def _tile(rows: Any, c: Any, a: Any, b: Any, accumulate: Callable[..., Any], chains: int) -> Any:
    """Successive terms go to `chains` sums in turn."""
    if not isinstance(rows, types.IntegerLiteral):
        return None
    vector, lines, wide = ir.VectorType(F32, COLUMNS), range(rows.literal_value), isinstance(c, types.UniTuple)

    def body(to: Any, _: Any, *values: Any) -> None:
        c_at, c_step, a_at, a_row, a_step, b_at, b_step, depth, add = values
        c_panels, b_panels = (cgutils.unpack_tuple(to, each) if wide else [each] for each in (c_at, b_at))
        places = [to.gep(panel, [to.mul(c_step, I64(i))]) for i in lines for panel in c_panels]
        sums, *more = every = [[cgutils.alloca_once(to, vector) for _ in places] for _ in range(chains)]
        for slot in itertools.chain(*every):
            to.store(ir.Constant(vector, None), slot)

        def step(k: Any, slots: list[Any]) -> None:
            rights = [load_bits(to, to.gep(panel, [to.mul(k, b_step)]), a, COLUMNS) for panel in b_panels]
            for i in lines:
                left = to.load(to.gep(a_at, [to.add(to.mul(a_row, I64(i)), to.mul(k, a_step))]))
                left = broadcast(to, left, COLUMNS)
                for slot, right in zip(slots[i * len(rights) :], rights, strict=False):
                    to.store(accumulate(to, to.load(slot), left, right), slot)

        unrolled = 4 // len(c_panels)
        whole = to.and_(depth, I64(-unrolled))
        with cgutils.for_range_slice(to, I64(0), whole, I64(unrolled)) as (k, _):
            for ahead in range(unrolled):
                step(to.add(k, I64(ahead)), every[ahead % chains])
        with cgutils.for_range_slice(to, whole, depth, I64(1)) as (k, _):
            step(k, sums)
        for others in more:
            for slot, other in zip(sums, others, strict=True):
                to.store(to.fadd(to.load(slot), to.load(other)), slot)
        with to.if_then(add):
            for slot, place in zip(sums, places, strict=True):
                to.store(to.fadd(to.load(slot), load_bits(to, place, a, COLUMNS)), slot)
        for slot, place in zip(sums, places, strict=True):
            store_bits(to, place, a, to.load(slot))

    i64 = types.int64
    return emit(types.none(rows, c, i64, a, i64, i64, b, i64, i64, types.boolean), body)
