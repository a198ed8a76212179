"""The backward pass in Numba.

The rows are cut into a fixed number of parts, and each part has its own float32 sums for the weight and the bias. The
thread that finishes last adds them in order, so the result does not depend on which thread took which part.
"""

from functools import cache
from typing import Any

import numpy as np

from fusetune_kernels.backends.numba.pointers import item_bytes, pointer, scratch
from fusetune_kernels.backends.numba.simd import fence, fma, load, prefetch, rounded_result, store, total, width, zeros
from fusetune_kernels.backends.numba.threads import Task, inline, next_item, outline, tally
from fusetune_kernels.ops.norm.numba.lanes import GROUP, deposit, fetch, plain_nan
from fusetune_kernels.ops.norm.numba.rows import (
    BF16,
    FINISHED,
    FP32,
    FRAME,
    LINE,
    STACK,
    adjacent,
    locate,
    private_memory,
    widen_parameter,
)

_BLOCK = 4096  # elements summed in float32 before they join a float64 total
_RECENT = 64  # rows summed before they join their part's sums. One long running sum would lose more digits


@inline
def _products(x: Any, grad: Any, w: Any, mean: float, i: int, end: int, like: Any) -> tuple[int, float, float]:
    sums, products = like, like
    while i + width(like) <= end:
        scaled = fetch(grad + i, like, x) * load(w + i, like)
        sums, products = sums + scaled, fma(scaled, fetch(x + i, like, x) - mean, products)
        i += width(like)
    return i, total(sums), total(products)


@inline
def _mean_products(x: Any, grad: Any, w: Any, mean: float, rstd: float, count: int) -> tuple[Any, Any]:
    """The means of grad * w and of grad * w * the normalised x."""
    i, sums, products = np.int64(0), 0.0, 0.0
    while i + GROUP <= count:
        i, more, more_products = _products(x, grad, w, mean, i, min(i + _BLOCK, count), zeros(GROUP))
        sums, products = sums + more, products + more_products
    if i < count:
        _, more, more_products = _products(x, grad, w, mean, i, count, zeros(1))
        sums, products = sums + more, products + more_products
    return np.float32(sums / count), np.float32(products / count * rstd)


@inline
def _write(row: Any, kept: Any, later: Any, terms: Any, flags: Any, centered: bool, i: int, end: int, like: Any) -> int:
    (dx, x, grad, added), (w, d_weight, d_bias) = row, kept
    (mean, rstd, shift, slope), (llama, streaming, residual, learning) = terms, flags
    while i + width(like) <= end:
        for at in range(0, width(like), LINE // item_bytes(grad)):
            prefetch(later[0] + (i + at))
            prefetch(later[1] + (i + at))
        g, n = fetch(grad + i, like, x), (fetch(x + i, like, x) - mean) * rstd
        result = g * load(w + i, like)
        result = fma(n, -slope, result - shift if centered else result) * rstd
        if not centered and residual:
            result += fetch(added + i, like, x)
        deposit(dx + i, result if item_bytes(grad) == item_bytes(x) else plain_nan(result), x, streaming)
        if learning:
            store(d_weight + i, fma(g, rounded_result(n, x) if not centered and llama else n, load(d_weight + i, like)))
            if centered:
                store(d_bias + i, load(d_bias + i, like) + g)
        i += width(like)
    return i


@outline
def _drain(sums: Any, recent: Any, count: int, first: bool) -> None:
    for i in range(0, count, 16):
        store(
            sums + i, load(recent + i, zeros(16)) if first else load(sums + i, zeros(16)) + load(recent + i, zeros(16))
        )
        store(recent + i, zeros(16))


@inline
def _combine(address: int, kind: int, sums: Any, step: int, parts: int, i: int, end: int, order: Any, like: Any) -> int:
    while i + width(like) <= end:
        values = load(sums + i, like)
        for part in range(1, parts):
            values += load(sums + (part * step + i), like)
        if kind == FP32:
            deposit(pointer(address, "fp32") + i, values, order, False)
        elif kind == BF16:
            deposit(pointer(address, "bf16") + i, plain_nan(values), order, False)
        else:
            deposit(pointer(address, "fp16") + i, values, order, False)
        i += width(like)
    return i


@outline
def _finish(f: Any, address: int, kind: int, sums: Any, step: int, order: Any) -> None:
    if address:
        i = _combine(address, kind, sums, step, f.parts, 0, f.width, order, zeros(GROUP))
        _combine(address, kind, sums, step, f.parts, i, f.width, order, zeros(1))


@cache
def task(dtype: str, out_dtype: str, centered: bool) -> Task:
    def work(f: Any) -> None:
        part = next_item(f)
        if part >= f.parts:
            return
        own, count, span = private_memory(f, scratch(STACK)), f.width, f.padded * (2 if centered else 1)
        w, stats, order = pointer(own, "fp32"), pointer(f.stats, "fp32"), pointer(f.x, dtype)
        recent, sums = w + f.padded, pointer(f.workspace if f.workspace else own + f.private_bytes, "fp32")
        learning = (f.second | f.third) != 0
        kept, flags = (w, recent, recent + f.padded), (f.llama != 0, f.streaming != 0, f.added != 0, learning)
        widen_parameter(w, f.weight, f.weight_kind, count, f.weight_offset, order)
        for i in range(0, span if learning else 0, 16):
            store(recent + i, zeros(16))
        while part < f.parts:
            row, end, waiting, first = part * f.part_rows, min((part + 1) * f.part_rows, f.rows), 0, True
            while row < end:
                outer, middle, inner, place, rows = locate(f, row, min(end, row + _RECENT - waiting))
                x = order + (outer * f.x_outer + middle * f.x_middle + inner * f.x_inner)
                x, x_step = adjacent(f, x, f.x_inner, f.x_column, rows, pointer(own + f.x_stage, dtype))
                g = pointer(f.grad, out_dtype) + (outer * f.grad_outer + middle * f.grad_middle + inner * f.grad_inner)
                g, g_step = adjacent(f, g, f.grad_inner, f.grad_column, rows, pointer(own + f.grad_stage, out_dtype))
                r = pointer(f.added, dtype) + (outer * f.added_outer + middle * f.added_middle + inner * f.added_inner)
                r, r_step = adjacent(f, r, f.added_inner, f.added_column, rows, pointer(own + f.added_stage, dtype))
                for _ in range(rows):
                    mean, rstd = (stats[place], stats[place + f.rows]) if centered else (np.float32(0), stats[place])
                    shift, slope = _mean_products(x, g, w, mean, rstd, count)
                    here, terms = (pointer(f.out, dtype) + place * count, x, g, r), (mean, rstd, shift, slope)
                    later = x + f.ahead * x_step, g + f.ahead * g_step
                    done = _write(here, kept, later, terms, flags, centered, 0, count, zeros(GROUP))
                    _write(here, kept, later, terms, flags, centered, done, count, zeros(1))
                    x, g, r, place = x + x_step, g + g_step, r + r_step, place + f.out_inner
                row, waiting = row + rows, waiting + rows
                if waiting == _RECENT or row == end:
                    _drain(sums + part * span, recent, span if learning else 0, first)
                    waiting, first = 0, False
            if learning and tally(f, FINISHED) == f.parts - 1:
                _finish(f, f.second, f.weight_kind, sums, span, order)
                _finish(f, f.third, f.bias_kind, sums + f.padded, span, order)
            part = next_item(f)
        if f.streaming:
            fence()

    return FRAME.compile(work)
