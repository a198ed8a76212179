"""Cosines and sines inside the CPU kernel that equal PyTorch's bit for bit.

One ulp of difference can round a bf16 cosine the other way, and cancellation turns that into a visible error. So the
kernel calls the same MKL functions as PyTorch. They are slow, so for half dtypes a polynomial goes first, and stands
wherever its error cannot change the rounded value.
"""

import ctypes
import math
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types

from fusetune_kernels.backends.numba.pointers import I32, I64, emit, item_bytes, native
from fusetune_kernels.backends.numba.simd import (
    absolute,
    all_equal,
    fma,
    load,
    nearest_whole,
    rounded,
    store,
    where_less,
    zeros,
)
from fusetune_kernels.backends.numba.target import HAS_FMA
from fusetune_kernels.backends.numba.threads import inline, outline, torch_symbol

_MKL_MODE = 0x140102  # high accuracy, denormals kept, errors ignored
_LARGEST_ANGLE = 2.0**20
_RELATIVE_ERROR = 6e-7  # the polynomial's and MKL's together, with room to spare


@cache
def library_functions() -> tuple[int, int] | None:
    """The addresses of PyTorch's vector cosine and sine, or None if this build computes them some other way."""
    cpu = torch.device("cpu")
    angles = torch.logspace(-3, 6, 1021, dtype=torch.float32, device=cpu)
    addresses = []
    for name, expected in (("vmsCos", angles.cos()), ("vmsSin", angles.sin())):
        if (function := torch_symbol(name)) is None:
            return None
        function.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        actual = torch.zeros_like(angles)
        function(len(angles), angles.data_ptr(), actual.data_ptr(), _MKL_MODE)
        if not torch.equal(actual, expected):
            return None
        addresses.append(ctypes.cast(function, ctypes.c_void_p).value or 0)
    return addresses[0], addresses[1]


@native
def _call_library(_: Any, function: Any, out: Any, angles: Any, count: Any) -> Any:
    def body(b: Any, address: Any, to: Any, of: Any, n: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I32, of.type, to.type, I64])
        b.call(b.inttoptr(address, signature.as_pointer()), [b.trunc(n, I32), of, to, I64(_MKL_MODE)])

    return emit(types.none(types.int64, out, angles, types.int64), body)


@inline
def _approximate(x: Any) -> Any:
    turns = nearest_whole(x * 0.6366197723675814)  # quarter turns
    r = fma(turns, -1.5707963705062866, x)  # pi/2 in three float32 parts
    r = fma(turns, 4.371138828673793e-08, r)
    r = fma(turns, 1.7151245100058819e-15, r)
    z = r * r  # Taylor series on [-pi/4, pi/4], and a little beyond
    sin = fma(fma(fma(fma(z, 1 / 362880, -1 / 5040), z, 1 / 120), z, -1 / 6) * z, r, r)
    cos = fma(fma(fma(fma(fma(z, -1 / 3628800, 1 / 40320), z, -1 / 720), z, 1 / 24), z, -0.5), z, 1.0)
    quadrant = fma(nearest_whole(turns * 0.25), -4.0, turns)  # -2 to 2
    size = absolute(quadrant)
    keep, swap = 1.0 - size, where_less(size, 1.5, quadrant, 0.0)  # the quadrant's own cosine and sine
    return cos * keep - sin * swap, sin * keep + cos * swap


@outline
def cos_and_sin(cos: Any, sin: Any, angles: Any, count: int, target: Any, cos_at: int, sin_at: int) -> None:
    """Fills `cos` and `sin` with values that round to the dtype of the pointer `target` as PyTorch's do."""
    done = 0
    while HAS_FMA and item_bytes(target) == 2 and done + 16 <= count:  # reducing the angle needs exact products
        x = load(angles + done, zeros(16))
        c, s = _approximate(x)
        error = where_less(absolute(x), _LARGEST_ANGLE, _RELATIVE_ERROR, math.nan)
        store(cos + done, c)
        store(sin + done, s)
        if not all_equal(rounded(fma(c, error, c), target), rounded(fma(c, -error, c), target)):
            _call_library(cos_at, cos + done, angles + done, 16)
        if not all_equal(rounded(fma(s, error, s), target), rounded(fma(s, -error, s), target)):
            _call_library(sin_at, sin + done, angles + done, 16)
        done += 16
    if done < count:
        _call_library(cos_at, cos + done, angles + done, count - done)
        _call_library(sin_at, sin + done, angles + done, count - done)
