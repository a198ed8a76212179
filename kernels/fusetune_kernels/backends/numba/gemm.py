"""The innermost step of a blocked float32 matrix product, for Numba code: one tile held in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fusetune_kernels.backends.numba.pointers import F32, I64, emit, native
from fusetune_kernels.backends.numba.simd import broadcast, call_llvm, load_bits, store_bits

COLUMNS = 16
MAX_ROWS = 6  # twelve accumulators, two rows of b and a broadcast fill AVX2's registers


@native
def multiply_tile(
    _: Any, rows: Any, c: Any, c_step: Any, a: Any, a_row: Any, a_step: Any, b: Any, b_step: Any, depth: Any, add: Any
) -> Any:
    """c[i * c_step + j] = the sum over k < depth of a[i * a_row + k * a_step] * b[k * b_step + j].

    That is for i < rows (a constant up to MAX_ROWS) and j < COLUMNS, on fp32 pointers. With `add`, the sum is added to
    what c held. Constant steps make the best code.
    """
    if not isinstance(rows, types.IntegerLiteral):
        return None
    vector, lines = ir.VectorType(F32, COLUMNS), range(rows.literal_value)

    def body(to: Any, _: Any, *values: Any) -> None:
        c_at, c_step, a_at, a_row, a_step, b_at, b_step, depth, add = values
        sums = [cgutils.alloca_once(to, vector) for _ in lines]
        for slot in sums:
            to.store(ir.Constant(vector, None), slot)

        def step(k: Any) -> None:
            right = load_bits(to, to.gep(b_at, [to.mul(k, b_step)]), b, COLUMNS)
            for i in lines:
                left = to.load(to.gep(a_at, [to.add(to.mul(a_row, I64(i)), to.mul(k, a_step))]))
                to.store(call_llvm(to, "llvm.fmuladd", broadcast(to, left, COLUMNS), right, to.load(sums[i])), sums[i])

        whole = to.and_(depth, I64(-4))
        with cgutils.for_range_slice(to, I64(0), whole, I64(4)) as (k, _):
            for ahead in range(4):
                step(to.add(k, I64(ahead)))
        with cgutils.for_range_slice(to, whole, depth, I64(1)) as (k, _):
            step(k)
        targets = [to.gep(c_at, [to.mul(c_step, I64(i))]) for i in lines]
        with to.if_then(add):
            for slot, target in zip(sums, targets, strict=True):
                to.store(to.fadd(to.load(slot), load_bits(to, target, c, COLUMNS)), slot)
        for slot, target in zip(sums, targets, strict=True):
            store_bits(to, target, c, to.load(slot))

    i64 = types.int64
    return emit(types.none(rows, c, i64, a, i64, i64, b, i64, i64, types.boolean), body)
