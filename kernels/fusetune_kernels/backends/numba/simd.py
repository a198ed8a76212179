"""Explicit float32 vectors for Numba code, so that speed does not hang on the auto-vectoriser.

    like = zeros(16)                 a vector's width is part of its type; `like` arguments only lend their width
    v = load(p, like); store(p, v)   convert from and to the pointer's dtype
    a + b, a * 2.0, -a               never fused or reordered; `fma` is explicit

Write a step once, and call it with a wide vector for the body of a row and with `zeros(1)` for its tail.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from fusetune_kernels.backends.numba.pointers import (
    F32,
    I32,
    I64,
    constant,
    define,
    emit,
    narrow,
    native,
    round_bf16_bits,
    upper_halves,
    widen,
)
from fusetune_kernels.backends.numba.target import HAS_FMA, IS_X86
from fusetune_kernels.backends.numba.threads import inline


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes, self.llvm = lanes, ir.VectorType(F32, lanes)
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def call_llvm(builder: Any, name: str, *values: Any) -> Any:
    """An elementwise LLVM intrinsic on vectors of one type."""
    kind = values[0].type
    signature = ir.FunctionType(kind, [kind] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"{name}.v{kind.count}f32"), values)


def lanewise(body: Callable[..., Any], *args: Any) -> Any:
    """An intrinsic's result, from `body(builder, *vectors)`. Scalars among `args` are broadcast."""
    kind = next(arg for arg in args if isinstance(arg, Vector))
    signature = kind(*(arg if isinstance(arg, Vector) else types.float32 for arg in args))
    return emit(signature, lambda b, *values: body(b, *(broadcast(b, value, kind.lanes) for value in values)))


def _define_arithmetic(name: str, instruction: str) -> None:
    def rule(*args: Any) -> Any:
        return lanewise(lambda b, x, y: getattr(b, instruction)(x, y), *args)

    for operation in (getattr(operator, name), getattr(operator, f"i{name}")):
        for patterns in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            define(operation, patterns, rule)


for _names in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_arithmetic(*_names)
define(operator.neg, (Vector,), lambda v: lanewise(lambda b, v: b.fneg(v), v))


@native
def zeros(_: Any, lanes: Any) -> Any:
    if isinstance(lanes, types.IntegerLiteral):
        kind = Vector(lanes.literal_value)
        return emit(kind(lanes), lambda b, _: ir.Constant(kind.llvm, None))


@native
def width(_: Any, v: Any) -> Any:
    return emit(types.int64(v), lambda b, _: I64(v.lanes))


@native
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z, rounded once if `HAS_FMA`, and otherwise twice."""
    return lanewise(lambda b, *values: call_llvm(b, "llvm.fma" if HAS_FMA else "llvm.fmuladd", *values), x, y, z)


@native
def absolute(_: Any, v: Any) -> Any:
    return lanewise(lambda b, v: call_llvm(b, "llvm.fabs", v), v)


@native
def nearest_whole(_: Any, v: Any) -> Any:
    return lanewise(lambda b, v: call_llvm(b, "llvm.rint", v), v)


@native
def where_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where x < y, and `otherwise` in the rest, NaN lanes included."""
    return lanewise(lambda b, x, y, t, o: b.select(b.fcmp_ordered("<", x, y), t, o), x, y, then, otherwise)


@native
def all_equal(_: Any, x: Any, y: Any) -> Any:
    """False if any lane is NaN."""

    def body(b: Any, u: Any, v: Any) -> Any:
        mask = ir.IntType(x.lanes)
        return b.icmp_unsigned("==", b.bitcast(b.fcmp_unordered("!=", u, v), mask), mask(0))

    return emit(types.boolean(x, y), body)


def fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combines the lanes pairwise, in a fixed order."""
    while (half := vector.type.count // 2) > 0:
        low, high = (shuffle(builder, vector, vector, list(range(at, at + half))) for at in (0, half))
        vector = combine(low, high)
    return builder.extract_element(vector, I32(0))


@native
def total(_: Any, v: Any) -> Any:
    return emit(types.float32(v), lambda b, v: fold(b, v, b.fadd))


@native
def swap_neighbours(_: Any, v: Any) -> Any:
    return lanewise(lambda b, x: shuffle(b, x, x, [i ^ 1 for i in range(v.lanes)]), v)


def _round(builder: Any, value: Any, dtype: str, any_nan: bool) -> Any:
    if dtype != "bf16":
        return widen(builder, narrow(builder, value, dtype), dtype)
    bits = round_bf16_bits(builder, value, any_nan=any_nan)
    return builder.bitcast(builder.and_(bits, constant(I32, -0x10000, bits)), value.type)


@native
def rounded(_: Any, v: Any, p: Any) -> Any:
    """`v` rounded to the dtype of the pointer `p`."""
    return emit(v(v, p), lambda b, value, _: _round(b, value, p.element, True))


@native
def rounded_result(_: Any, v: Any, p: Any) -> Any:
    """A quicker `rounded`, right for a sum or product of values that were all of that dtype."""
    return emit(v(v, p), lambda b, value, _: _round(b, value, p.element, False))


def load_bits(builder: Any, at: Any, kind: Any, lanes: int) -> Any:
    return builder.load(builder.bitcast(at, ir.VectorType(kind.stored, lanes).as_pointer()), align=1)


def store_bits(builder: Any, at: Any, kind: Any, bits: Any, streaming: Any = None) -> None:
    at, size = builder.bitcast(at, bits.type.as_pointer()), kind.bytes * bits.type.count
    if streaming is None or size < 16:
        builder.store(bits, at, align=1)
        return
    align = min(size, 64)
    aligned = builder.icmp_unsigned("==", builder.and_(builder.ptrtoint(at, I64), I64(align - 1)), I64(0))
    with builder.if_else(builder.and_(streaming, aligned)) as (past_the_cache, plainly):
        with past_the_cache:
            builder.store(bits, at, align=align).set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], True)  # or LLVM merges the two stores
        with plainly:
            builder.store(bits, at, align=1)


@native
def load(_: Any, p: Any, like: Any) -> Any:
    return emit(like(p, like), lambda b, at, _: widen(b, load_bits(b, at, p, like.lanes), p.element))


@native
def store(_: Any, p: Any, v: Any) -> Any:
    return emit(types.none(p, v), lambda b, at, value: store_bits(b, at, p, narrow(b, value, p.element)))


@native
def put(_: Any, p: Any, v: Any, streaming: Any) -> Any:
    """`store`, past the caches if `streaming` and `p` is aligned. End the task with `fence`."""
    signature = types.none(p, v, types.boolean)
    return emit(signature, lambda b, at, value, flag: store_bits(b, at, p, narrow(b, value, p.element), flag))


@native
def put_result(_: Any, p: Any, v: Any, streaming: Any) -> Any:
    """A quicker `put`, right wherever `rounded_result` is."""

    def body(b: Any, at: Any, value: Any, flag: Any) -> None:
        quick = p.element == "bf16"
        bits = upper_halves(b, round_bf16_bits(b, value, any_nan=False)) if quick else narrow(b, value, p.element)
        store_bits(b, at, p, bits, flag)

    return emit(types.none(p, v, types.boolean), body)


@native
def move(_: Any, target: Any, source: Any, like: Any, streaming: Any) -> Any:
    """Copies one vector's worth of elements bit for bit."""
    signature = types.none(target, source, like, types.boolean)
    return emit(signature, lambda b, to, of, _, s: store_bits(b, to, target, load_bits(b, of, source, like.lanes), s))


@native
def fence(_: Any) -> Any:
    """Makes streaming stores visible to other threads."""

    def body(b: Any) -> None:
        if IS_X86:
            signature = ir.FunctionType(ir.VoidType(), [])
            b.call(cgutils.get_or_insert_function(b.module, signature, "llvm.x86.sse.sfence"), [])
        else:
            b.fence("seq_cst")

    return emit(types.none(), body)


@native
def prefetch(_: Any, p: Any) -> Any:
    """Asks for the cache line at `p`, which need not be a valid address."""

    def body(b: Any, at: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
        b.call(function, [b.bitcast(at, cgutils.voidptr_t), I32(0), I32(3), I32(1)])

    return emit(types.none(p), body)


@inline
def convert_row(target: Any, source: Any, count: int) -> None:
    """Copies `count` adjacent elements from one pointer's dtype to the other's."""
    for i in range(0, count - 7, 8):
        store(target + i, load(source + i, zeros(8)))
    for i in range(count & -8, count):
        target[i] = source[i]


@native
def transpose8(_: Any, target: Any, target_step: Any, source: Any, source_step: Any) -> Any:
    """Transposes an 8×8 block, converting if the two dtypes differ. The steps are row strides in elements."""

    def body(b: Any, to: Any, to_step: Any, of: Any, of_step: Any) -> None:
        rows = [load_bits(b, b.gep(of, [b.mul(of_step, I64(i))]), source, 8) for i in range(8)]
        for run in (1, 2, 4):
            first = [at + i + side for at in range(0, 4, run) for side in (0, 8) for i in range(run)]
            mixed = []
            for group in range(0, 8, 2 * run):
                for i in range(group, group + run):
                    mixed += [shuffle(b, rows[i], rows[i + run], [lane + skip for lane in first]) for skip in (0, 4)]
            rows = mixed
        for i, row in enumerate(rows):
            if target.element != source.element:
                row = narrow(b, widen(b, row, source.element), target.element)
            store_bits(b, b.gep(to, [b.mul(to_step, I64(i))]), target, row)

    return emit(types.none(target, types.int64, source, types.int64), body)
