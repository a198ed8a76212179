"""The forward pass in Numba. A row is summed, then read again from the cache and written while a later one arrives."""

import math
from functools import cache
from typing import Any

import numpy as np

from fusetune_kernels.backends.numba.pointers import item_bytes, pointer, scratch
from fusetune_kernels.backends.numba.simd import fence, fma, load, prefetch, rounded_result, total, width, zeros
from fusetune_kernels.backends.numba.threads import Task, inline, next_item
from fusetune_kernels.ops.norm.numba.lanes import GROUP, deposit, fetch
from fusetune_kernels.ops.norm.numba.rows import FRAME, LINE, STACK, adjacent, locate, private_memory, widen_parameter

_BLOCK = 4096  # elements summed in float32 before they join a float64 total


@inline
def _add(target: Any, x: Any, residual: Any, i: int, end: int, like: Any) -> int:
    while i + width(like) <= end:
        deposit(target + i, fetch(x + i, like, x) + fetch(residual + i, like, x), x, False)
        i += width(like)
    return i


@inline
def _powers(x: Any, i: int, end: int, shift: float, like: Any) -> tuple[int, float, float]:
    sums, squares = like, like
    while i + width(like) <= end:
        values = fetch(x + i, like, x) - shift
        sums, squares = sums + values, fma(values, values, squares)
        i += width(like)
    return i, total(sums), total(squares)


@inline
def _mean_powers(x: Any, count: int, shift: float) -> tuple[float, float]:
    """The means of x - shift and of its square."""
    i, sums, squares = np.int64(0), 0.0, 0.0
    while i + 32 <= count:
        i, more, more_squares = _powers(x, i, min(i + _BLOCK, count), shift, zeros(32))
        sums, squares = sums + more, squares + more_squares
    if i < count:
        _, more, more_squares = _powers(x, i, count, shift, zeros(1))
        sums, squares = sums + more, squares + more_squares
    return sums / count, squares / count


@inline
def _moments(x: Any, count: int, centered: bool) -> tuple[Any, Any]:
    """A row whose mean is large beside its spread is summed again about that mean, so that nothing cancels."""
    mean, square = _mean_powers(x, count, np.float32(0))
    if not centered:
        return np.float32(0), np.float32(square)
    if 4 * mean * mean <= square < math.inf:
        return np.float32(mean), np.float32(square - mean * mean)
    shift = np.float32(mean)
    mean, square = _mean_powers(x, count, shift)
    variance = square - mean * mean
    return np.float32(shift + mean), np.float32(0 if variance < 0 else variance)


@inline
def _parameter(p: Any, like: Any, x: Any, in_place: bool) -> Any:
    return fetch(p, like, x) if in_place else load(p, like)


@inline
def _write(out: Any, x: Any, w: Any, b: Any, later: Any, moments: Any, flags: Any, i: int, end: int, like: Any) -> int:
    (mean, rstd), (llama, streaming, centered, in_place) = moments, flags
    while i + width(like) <= end:
        for at in range(0, width(like), LINE // item_bytes(x)):
            prefetch(later[0] + (i + at))
            if not centered:
                prefetch(later[1] + (i + at))
            if not streaming:
                prefetch(later[2] + (i + at))
        scale = _parameter(w + i, like, x, in_place)
        if centered:
            y = fma((fetch(x + i, like, x) - mean) * rstd, scale, _parameter(b + i, like, x, in_place))
        else:
            y = fetch(x + i, like, x) * rstd
            y = (rounded_result(y, x) if llama else y) * scale
        deposit(out + i, y, x, streaming)
        i += width(like)
    return i


@cache
def task(dtype: str, out_dtype: str, centered: bool, in_place: bool) -> Task:
    """With `in_place` the weight and bias have the dtype of x, and are read where they are instead of widened first."""
    parameters = dtype if in_place else "fp32"

    def work(f: Any) -> None:
        part = next_item(f)
        if part >= f.parts:
            return
        own, count, eps = private_memory(f, scratch(STACK)), f.width, np.float32(f.eps)
        stats, order = pointer(f.stats, "fp32"), pointer(f.x, dtype)
        w = pointer(f.weight if in_place else own, parameters)
        b = pointer(f.bias if in_place else own + 4 * f.padded, parameters)
        flags = f.llama != 0, f.streaming != 0, centered, in_place
        if not in_place:
            widen_parameter(w, f.weight, f.weight_kind, count, f.weight_offset, order)
            if centered:
                widen_parameter(b, f.bias, f.bias_kind, count, np.float64(0), order)
        while part < f.parts:
            row, end = part * f.part_rows, min((part + 1) * f.part_rows, f.rows)
            while row < end:
                outer, middle, inner, place, rows = locate(f, row, end)
                x = order + (outer * f.x_outer + middle * f.x_middle + inner * f.x_inner)
                x, x_step = adjacent(f, x, f.x_inner, f.x_column, rows, pointer(own + f.x_stage, dtype))
                r = pointer(f.added, dtype) + (outer * f.added_outer + middle * f.added_middle + inner * f.added_inner)
                r, r_step = adjacent(f, r, f.added_inner, f.added_column, rows, pointer(own + f.added_stage, dtype))
                for _ in range(rows):
                    source, out = x, pointer(f.out, out_dtype) + place * count
                    if not centered and f.added:
                        source = pointer(f.second, dtype) + place * count
                        _add(source, x, r, _add(source, x, r, 0, count, zeros(GROUP)), count, zeros(1))
                    mean, variance = _moments(source, count, centered)
                    moments = mean, np.float32(1) / np.float32(math.sqrt(variance + eps))
                    if f.stats:
                        stats[place] = mean
                        stats[place + f.rows if centered else place] = moments[1]
                    later_out = out + f.ahead * f.out_inner * count
                    later = x + f.ahead * x_step, r + f.ahead * r_step if f.added else x, later_out
                    i = _write(out, source, w, b, later, moments, flags, 0, count, zeros(32))
                    if GROUP < 32:
                        i = _write(out, source, w, b, later, moments, flags, i, count, zeros(GROUP))
                    _write(out, source, w, b, later, moments, flags, i, count, zeros(1))
                    x, r, place = x + x_step, r + r_step, place + f.out_inner
                row += rows
            part = next_item(f)
        if f.streaming:
            fence()

    return FRAME.compile(work)
