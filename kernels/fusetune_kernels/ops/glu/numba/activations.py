"""Each activation's value and slope on vectors: computed for fp32, and looked up for bf16 and fp16.

A half dtype has only 65,536 values. A table that PyTorch's own operators fill gives their results bit for bit, and
costs the same for every activation.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types

from fusetune_kernels.backends.numba.pointers import F32, I16, I32, I64, constant, emit, native, shaped
from fusetune_kernels.backends.numba.simd import absolute, fma, lanewise, shuffle, where_less
from fusetune_kernels.backends.numba.threads import inline
from fusetune_kernels.ops.glu.arguments import ACTIVATIONS
from fusetune_kernels.ops.glu.reference import activate, activate_backward

SILU, GELU_TANH = ACTIVATIONS.index("silu"), ACTIVATIONS.index("gelu-tanh")
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number, with the exponent's bias, in the low bits


@cache
def table(activation: str, dtype: torch.dtype, backward: bool) -> np.ndarray:
    """For each bit pattern, the rounded value in float32. For the backward pass, the slope follows each."""
    gates = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16).view(np.int16)).view(dtype)
    columns = [activate(gates, activation).float()]
    if backward:
        columns.append(activate_backward(torch.ones_like(columns[0]), gates.float(), activation))
    return np.stack([column.numpy() for column in columns], axis=1)


def _entries(b: Any, start: Any, gates: Any, lanes: int, entry: Any) -> Any:
    """One load for each lane. The gather instructions are no quicker on most CPUs, and far slower on some."""
    start, found = b.inttoptr(start, entry.as_pointer()), ir.Constant(ir.VectorType(entry, lanes), ir.Undefined)
    for lane in range(lanes):
        bits = b.zext(b.load(b.gep(b.bitcast(gates, I16.as_pointer()), [I64(lane)])), I64)
        found = b.insert_element(found, b.load(b.gep(start, [bits]), align=4), I32(lane))
    return found


@native
def look_up(_: Any, start: Any, gates: Any, like: Any) -> Any:
    return emit(like(types.int64, gates, like), lambda b, start, at, _: _entries(b, start, at, like.lanes, F32))


@native
def look_up_both(_: Any, start: Any, gates: Any, like: Any) -> Any:
    both = types.UniTuple(like, 2)

    def generate(context: Any, b: Any, _: Any, values: Any) -> Any:
        found = _entries(b, values[0], values[1], like.lanes, ir.DoubleType())
        pairs = b.bitcast(found, ir.VectorType(F32, 2 * like.lanes))
        sides = [shuffle(b, pairs, pairs, list(range(side, 2 * like.lanes, 2))) for side in (0, 1)]
        return context.make_tuple(b, both, sides)

    return both(types.int64, gates, like), generate


@native
def _as_exponent(_: Any, v: Any) -> Any:
    return lanewise(lambda b, x: b.bitcast(b.shl(b.bitcast(x, shaped(I32, x)), constant(I32, 23, x)), x.type), v)


@inline
def _exp(x: Any) -> Any:
    """It is 0 below -87.7 and infinite above 88.4, and keeps NaN."""
    x = where_less(x, -88.0, -88.0, where_less(89.0, x, 89.0, x))
    biased = fma(x, 1.4426950408889634, _ROUNDER)
    whole = biased - _ROUNDER
    r = fma(whole, 2.1219444005469057e-4, fma(whole, -0.693359375, x))  # ln 2 in two parts
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    return fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0) * _as_exponent(biased)


@inline
def compute(x: Any, kind: int) -> tuple[Any, Any]:
    """The value and the slope. Infinities give what they give in PyTorch."""
    if kind == SILU:
        sigmoid = 1.0 / (1.0 + _exp(-x))
        return x * sigmoid, sigmoid * fma(x, 1.0 - sigmoid, 1.0)
    square = x * x
    if kind == GELU_TANH:  # (1 + tanh(y)) / 2 is the sigmoid of 2y. The constant is 2√(2/π)
        sigmoid = 1.0 / (1.0 + _exp(x * fma(square, -1.5957691216057308 * 0.044715, -1.5957691216057308)))
        rate = fma(square, 3 * 1.5957691216057308 * 0.044715, 1.5957691216057308)
        return x * sigmoid, fma(x * sigmoid * (1.0 - sigmoid), rate, sigmoid)
    # Abramowitz and Stegun's 7.1.26 for erfc, which is within 1.5e-7.
    bell, t = _exp(square * -0.5), 1.0 / fma(absolute(x), 0.3275911 * 0.7071067811865476, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = series * t * 0.5 * bell
    below = where_less(x, 0.0, tail, 1.0 - tail)
    return x * below, fma(x, bell * 0.3989422804014327, below)
