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
# Six rows fill AVX2's registers. With AVX-512 a row is one register, and it takes eight to keep both multipliers busy.
TALL_TILES = target.REGISTER_BYTES == 64


@native
def multiply_tile(
    _: Any, rows: Any, c: Any, c_step: Any, a: Any, a_row: Any, a_step: Any, b: Any, b_step: Any, depth: Any, add: Any
) -> Any:
    """c[i * c_step + j] = the sum over k < depth of a[i * a_row + k * a_step] * b[k * b_step + j].

    That is for i < rows (a constant up to 6, or 16 with TALL_TILES) and j < COLUMNS, on fp32 pointers. With `add`, the
    sum is added to what c held. Constant steps make the best code.
    """
    return _tile(rows, c, a, b, lambda to, sums, x, y: call_llvm(to, "llvm.fmuladd", x, y, sums), 1)


@native
def dot_tile(
    _: Any, rows: Any, c: Any, c_step: Any, a: Any, a_row: Any, a_step: Any, b: Any, b_step: Any, depth: Any, add: Any
) -> Any:
    """`multiply_tile` where each element of a and b is a pair of bf16 values. It traps without FAST_BF16_DOTS."""
    if target.FAST_BF16_DOTS:
        return _tile(rows, c, a, b, bf16.add_dots, 2)  # six sums alone would wait for one another
    trap = ir.FunctionType(ir.VoidType(), [])
    return emit(
        _signature(rows, c, a, b),
        lambda to, *_: to.call(cgutils.get_or_insert_function(to.module, trap, "llvm.trap"), []),
    )


def _signature(rows: Any, c: Any, a: Any, b: Any) -> Any:
    i64 = types.int64
    return types.none(rows, c, i64, a, i64, i64, b, i64, i64, types.boolean)


def _tile(rows: Any, c: Any, a: Any, b: Any, accumulate: Callable[..., Any], chains: int) -> Any:
    """Successive terms go to `chains` sums in turn."""
    if not isinstance(rows, types.IntegerLiteral):
        return None
    vector, lines = ir.VectorType(F32, COLUMNS), range(rows.literal_value)

    def body(to: Any, _: Any, *values: Any) -> None:
        c_at, c_step, a_at, a_row, a_step, b_at, b_step, depth, add = values
        sums, *more = every = [[cgutils.alloca_once(to, vector) for _ in lines] for _ in range(chains)]
        for slot in itertools.chain(*every):
            to.store(ir.Constant(vector, None), slot)

        def step(k: Any, slots: list[Any]) -> None:
            right = load_bits(to, to.gep(b_at, [to.mul(k, b_step)]), b, COLUMNS)
            for i in lines:
                left = to.load(to.gep(a_at, [to.add(to.mul(a_row, I64(i)), to.mul(k, a_step))]))
                to.store(accumulate(to, to.load(slots[i]), broadcast(to, left, COLUMNS), right), slots[i])

        whole = to.and_(depth, I64(-4))
        with cgutils.for_range_slice(to, I64(0), whole, I64(4)) as (k, _):
            for ahead in range(4):
                step(to.add(k, I64(ahead)), every[ahead % chains])
        with cgutils.for_range_slice(to, whole, depth, I64(1)) as (k, _):
            step(k, sums)
        for others in more:
            for slot, other in zip(sums, others, strict=True):
                to.store(to.fadd(to.load(slot), to.load(other)), slot)
        places = [to.gep(c_at, [to.mul(c_step, I64(i))]) for i in lines]
        with to.if_then(add):
            for slot, place in zip(sums, places, strict=True):
                to.store(to.fadd(to.load(slot), load_bits(to, place, c, COLUMNS)), slot)
        for slot, place in zip(sums, places, strict=True):
            store_bits(to, place, c, to.load(slot))

    return emit(_signature(rows, c, a, b), body)
