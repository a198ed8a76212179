"""Typed pointers for Numba code. Numba has no bf16 or fp16, so the pointer's type says how to convert.

p = pointer(address, "bf16")     the dtype is a constant: fp32, bf16, fp16, fp64, i32 or i64
p + n                            n elements on
p[i], p[i] = x                   one element; bf16 and fp16 read as float32, and are rounded when written
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from fusetune_kernels.backends.numba.target import HAS_FP16

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_STORED = {"fp32": F32, "bf16": I16, "fp16": I16, "fp64": ir.DoubleType(), "i32": I32, "i64": I64}
_READ_AS = {"fp64": types.float64, "i32": types.int32, "i64": types.int64}
ITEM_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp64": 8, "i32": 4, "i64": 8}
_REBIAS = (127 - 15) << 23  # from fp16's exponent to float32's

native = intrinsic(prefer_literal=True)


class Pointer(types.Type):
    def __init__(self, element: str) -> None:
        self.element, self.stored, self.bytes = element, _STORED[element], ITEM_BYTES[element]
        super().__init__(f"Pointer({element})")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, kind.stored.as_pointer())


def emit(signature: Any, body: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """An intrinsic's result, from `body(builder, *values)`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = body(builder, *values)
        return context.get_dummy_value() if signature.return_type == types.none else result

    return signature, generate


def shaped(element: Any, like: Any) -> Any:
    """The LLVM type `element`, as a vector if the value `like` is one."""
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def constant(element: Any, value: float, like: Any) -> Any:
    kind = shaped(element, like)
    return ir.Constant(kind, [value] * kind.count if isinstance(kind, ir.VectorType) else value)


def widen(builder: Any, raw: Any, dtype: str) -> Any:
    """Stored bits to float32."""
    if dtype == "bf16":
        bits = builder.shl(builder.zext(raw, shaped(I32, raw)), constant(I32, 16, raw))
        return builder.bitcast(bits, shaped(F32, raw))
    if dtype != "fp16":
        return raw
    if not HAS_FP16:
        return _widen_in_software(builder, raw)
    return builder.fpext(builder.bitcast(raw, shaped(ir.HalfType(), raw)), shaped(F32, raw))


def _widen_in_software(b: Any, raw: Any) -> Any:
    word, words, floats = partial(constant, I32, like=raw), shaped(I32, raw), shaped(F32, raw)
    bits = b.zext(raw, words)
    size = b.and_(bits, word(0x7FFF))
    finite = b.icmp_signed("<", size, word(0x7C00))
    normal = b.add(b.shl(size, word(13)), b.select(finite, word(_REBIAS), word(2 * _REBIAS)))
    subnormal = b.bitcast(b.fmul(b.sitofp(size, floats), constant(F32, 2.0**-24, raw)), words)
    unsigned = b.select(b.icmp_signed("<", size, word(0x400)), subnormal, normal)
    return b.bitcast(b.or_(unsigned, b.shl(b.xor(bits, size), word(16))), floats)


def _narrow_in_software(b: Any, value: Any) -> Any:
    word, words = partial(constant, I32, like=value), shaped(I32, value)
    bits = b.bitcast(value, words)
    size = b.and_(bits, word(0x7FFFFFFF))
    odd = b.and_(b.lshr(size, word(13)), word(1))
    normal = b.lshr(b.add(b.add(size, word(0xFFF - _REBIAS)), odd), word(13))
    # From 0.5 on, float32 is spaced as fp16's subnormals are, so this sum does the rounding.
    shifted = b.fadd(b.bitcast(size, value.type), constant(F32, 0.5, value))
    subnormal = b.and_(b.bitcast(shifted, words), word(0x7FF))
    finite = b.select(b.icmp_signed("<", size, word(_REBIAS + (1 << 23))), subnormal, normal)
    beyond = b.select(b.fcmp_unordered("uno", value, value), word(0x7E00), word(0x7C00))
    unsigned = b.select(b.icmp_signed("<", size, word(_REBIAS + (31 << 23))), finite, beyond)
    return b.trunc(b.or_(unsigned, b.lshr(b.xor(bits, size), word(16))), shaped(I16, value))


def round_bf16_bits(builder: Any, value: Any, *, any_nan: bool) -> Any:
    """32-bit words whose upper halves are `value` rounded to nearest even.

    The carry can turn a NaN with low payload bits into a number; `any_nan` pays two instructions to prevent it.
    """
    bits = builder.bitcast(value, shaped(I32, value))
    odd = builder.and_(builder.lshr(bits, constant(I32, 16, bits)), constant(I32, 1, bits))
    bits = builder.add(builder.add(bits, constant(I32, 0x7FFF, bits)), odd)
    if any_nan:
        bits = builder.or_(bits, builder.sext(builder.fcmp_unordered("uno", value, value), bits.type))
    return bits


def upper_halves(builder: Any, bits: Any) -> Any:
    return builder.trunc(builder.lshr(bits, constant(I32, 16, bits)), shaped(I16, bits))


def narrow(builder: Any, value: Any, dtype: str) -> Any:
    """float32 to stored bits, rounded as PyTorch rounds."""
    if dtype == "bf16":
        return upper_halves(builder, round_bf16_bits(builder, value, any_nan=True))
    if dtype != "fp16":
        return value
    if not HAS_FP16:
        return _narrow_in_software(builder, value)
    return builder.bitcast(builder.fptrunc(value, shaped(ir.HalfType(), value)), shaped(I16, value))


@native
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    if isinstance(dtype, types.StringLiteral):
        kind = Pointer(dtype.literal_value)
        return emit(kind(types.int64, dtype), lambda b, address, _: b.inttoptr(address, kind.stored.as_pointer()))


@native
def item_bytes(_: Any, p: Any) -> Any:
    return emit(types.int64(p), lambda b, _: I64(p.bytes))


@native
def scratch(_: Any, size: Any) -> Any:
    """The address of `size` bytes (a constant) on the calling function's stack, aligned to a cache line."""

    def body(builder: Any, _: Any) -> Any:
        with builder.goto_entry_block():
            slot = builder.alloca(ir.ArrayType(ir.IntType(8), size.literal_value))
            slot.align = 64
        return builder.ptrtoint(slot, I64)

    return emit(types.int64(size), body) if isinstance(size, types.IntegerLiteral) else None


@native
def copy(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Copies `count` elements bit for bit."""
    signature = types.none(target, source, types.int64)
    return emit(signature, lambda b, to, of, n: cgutils.raw_memcpy(b, to, of, n, target.bytes))


@native
def copy_one(_: Any, target: Any, source: Any) -> Any:
    return emit(types.none(target, source), lambda b, to, of: b.store(b.load(of), to))


def define(operation: Any, patterns: tuple[Any, ...], rule: Callable[..., Any]) -> None:
    """Gives an operator a meaning on our types. `rule(*types)` returns what `emit` does.

    This lowers straight to IR. `numba.extending.overload` would compile a function for each use, ten times slower.
    """

    @infer_global(operation)
    class Typing(AbstractTemplate):
        def generic(self, args: Any, _: Any) -> Any:
            if len(args) == len(patterns) and all(map(isinstance, args, patterns)):
                return rule(*args)[0]

    @lower_builtin(operation, *patterns)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return rule(*signature.args)[1](context, builder, signature, values)


def _advance(p: Any, _: Any) -> Any:
    return emit(p(p, types.int64), lambda b, at, n: b.gep(at, [n]))


def _read(p: Any, _: Any) -> Any:
    signature = _READ_AS.get(p.element, types.float32)(p, types.int64)
    return emit(signature, lambda b, at, i: widen(b, b.load(b.gep(at, [i])), p.element))


def _write(p: Any, *_: Any) -> Any:
    signature = types.none(p, types.int64, _READ_AS.get(p.element, types.float32))
    return emit(signature, lambda b, at, i, value: b.store(narrow(b, value, p.element), b.gep(at, [i])))


define(operator.add, (Pointer, types.Integer), _advance)
define(operator.iadd, (Pointer, types.Integer), _advance)
define(operator.getitem, (Pointer, types.Integer), _read)
define(operator.setitem, (Pointer, types.Integer, types.Number), _write)
