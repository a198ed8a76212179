"""The factor update on the CPU, in Numba: one triangle of each Gram product, with the moving average fused in.

For each factor the gradient is first packed into float32 panels of 16 rows, stored (depth block, panel, depth, 16).
Each square tile on or below the diagonal is then summed in scratch memory and blended into both sides of the factor.

Where bf16 dot products are quick, a panel holds pairs along the depth. A gradient with values so small that those
instructions could flush them is packed again, in float32.
"""

import ctypes
from functools import cache
from typing import Any

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.numba.bf16 import any_tiny, pair_up
from fusetune_kernels.backends.numba.gemm import WIDE_TILES, dot_tile, multiply_tile
from fusetune_kernels.backends.numba.pointers import pointer, scratch
from fusetune_kernels.backends.numba.simd import fma, load, prefetch, store, transpose8, zeros
from fusetune_kernels.backends.numba.target import FAST_BF16_DOTS
from fusetune_kernels.backends.numba.threads import Frame, Task, inline, next_item, outline
from fusetune_kernels.backends.pages import allocator
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.kronecker.arguments import lerp_terms

_SUMS = 256 * 256 * 4  # bytes for the largest tile
_GROUP = 16  # panels that one item packs
_RUN = 32  # of the depth, widened at once on its way into pairs

_PACK = Frame(each_call="grad packed tiny", fixed="size depth row_step depth_step panels block")
_GRAM = Frame(
    each_call="factor packed depth paired coefficient:d from_end", fixed="size row_step column_step panels block tile"
)


@inline
def _pack_panel(to: Any, of: Any, rows: int, depth: int, row_step: int, depth_step: int) -> None:
    done = 0
    if rows == 16 and row_step == 1:
        for k in range(depth):
            store(to + 16 * k, load(of + k * depth_step, zeros(16)))
        done = depth
    elif rows == 16 and depth_step == 1:
        done = depth & -8
        for half in range(0, 16, 8):
            for k in range(0, done, 8):
                transpose8(to + 16 * k + half, 16, of + half * row_step + k, row_step)
    for k in range(done, depth):
        store(to + 16 * k, zeros(16))
        for i in range(rows):
            to[16 * k + i] = of[i * row_step + k * depth_step]


@cache
def _pack(dtype: str) -> Task:
    def work(f: Any) -> None:
        groups = -(-f.panels // _GROUP)
        while True:
            item = next_item(f)
            start, first = item // groups * f.block, item % groups * _GROUP
            if start >= f.depth:
                break
            depth = min(f.block, f.depth - start)
            run = 16 if f.row_step == 1 else depth  # read along memory, whichever way it lies
            for k in range(0, depth, run):
                for panel in range(first, min(first + _GROUP, f.panels)):
                    to = pointer(f.packed, "fp32") + 16 * (start * f.panels + panel * depth + k)
                    of = pointer(f.grad, dtype) + 16 * panel * f.row_step + (start + k) * f.depth_step
                    _pack_panel(to, of, min(16, f.size - 16 * panel), min(run, depth - k), f.row_step, f.depth_step)

    return _PACK.compile(work)


@cache
def _pack_pairs() -> Task:
    """`block` counts pairs here, as it does for `_gram`."""

    def work(f: Any) -> None:
        groups, wide = -(-f.panels // _GROUP), pointer(scratch(64 * _RUN), "fp32")
        while True:
            item = next_item(f)
            start, first = item // groups * 2 * f.block, item % groups * _GROUP
            if start >= f.depth:
                break
            depth = min(2 * f.block, f.depth - start)
            for k in range(0, depth, _RUN):
                for panel in range(first, min(first + _GROUP, f.panels)):
                    to = pointer(f.packed, "fp32") + 8 * (start * f.panels + panel * (depth + depth % 2) + k)
                    of = pointer(f.grad, "bf16") + 16 * panel * f.row_step + (start + k) * f.depth_step
                    run = min(_RUN, depth - k)
                    _pack_panel(wide, of, min(16, f.size - 16 * panel), run, f.row_step, f.depth_step)
                    for i in range(0, run, 2):
                        second = load(wide + 16 * (i + 1), zeros(16)) if i + 1 < run else zeros(16)
                        pairs = pair_up(load(wide + 16 * i, second), second)
                        store(to + 8 * i, pairs)
                        if any_tiny(pairs):
                            pointer(f.tiny, "i64")[0] = 1

    return _PACK.compile(work)


@outline
def _multiply(sums: Any, a: Any, b: Any, depth: int, add: bool, paired: bool) -> None:
    """A 16×16 block, stored as 256 adjacent values."""
    if FAST_BF16_DOTS and paired:
        dot_tile(8, sums, 16, a, 1, 16, b, 16, depth, add)
        dot_tile(8, sums + 128, 16, a + 8, 1, 16, b, 16, depth, add)
        return
    multiply_tile(6, sums, 16, a, 1, 16, b, 16, depth, add)
    multiply_tile(6, sums + 96, 16, a + 6, 1, 16, b, 16, depth, add)
    multiply_tile(4, sums + 192, 16, a + 12, 1, 16, b, 16, depth, add)


@outline
def _multiply_row(sums: Any, a: Any, b: Any, blocks: int, depth: int, add: bool, paired: bool) -> None:
    done = 0
    if WIDE_TILES and not paired:
        done = blocks & -2
        for j in range(0, done, 2):
            for i in range(0, 16, 8):
                c, panel = sums + (256 * j + 16 * i), b + 16 * depth * j
                multiply_tile(8, (c, c + 256), 16, a + i, 1, 16, (panel, panel + 16 * depth), 16, depth, add)
    for j in range(done, blocks):
        _multiply(sums + 256 * j, a, b + 16 * depth * j, depth, add, paired)


@inline
def _lerp(at: Any, gram: Any, coefficient: float, from_end: bool) -> None:
    old = load(at, gram)
    store(at, fma(coefficient, gram - old, gram if from_end else old))


@outline
def _blend(f: Any, sums: Any, row: int, column: int) -> None:
    at = pointer(f.factor, "fp32") + row * f.row_step + column * f.column_step
    columns, coefficient, from_end = min(16, f.size - column), f.coefficient, f.from_end != 0
    for i in range(min(16, f.size - row)):
        if columns == 16 and f.column_step == 1:
            prefetch(at + 32)
            _lerp(at, load(sums + 16 * i, zeros(16)), coefficient, from_end)
        else:
            for j in range(columns):
                _lerp(at + j * f.column_step, load(sums + 16 * i + j, zeros(1)), coefficient, from_end)
        at += f.row_step


@cache
def _gram() -> Task:
    def work(f: Any) -> None:
        sums, mirror = pointer(scratch(_SUMS), "fp32"), pointer(scratch(1024), "fp32")
        side = f.tile // 16
        tiles = -(-f.panels // side)
        while True:
            # Tiles are numbered diagonal by diagonal, from the corner in, so that the half-size ones come last.
            left, length = next_item(f), 1
            while left >= length:
                left, length = left - length, length + 1
            if length > tiles:
                break
            top, first = (tiles - length + left) * side, left * side
            rows = min(side, f.panels - top)
            for start in range(0, f.depth, f.block):
                depth = min(f.block, f.depth - start)
                panels = pointer(f.packed, "fp32") + 16 * start * f.panels
                for i in range(rows):
                    a, b = panels + 16 * depth * (top + i), panels + 16 * depth * first
                    blocks = i + 1 if top == first else side
                    _multiply_row(sums + 256 * i * side, a, b, blocks, depth, start > 0, f.paired != 0)
            for i in range(rows):
                for j in range(i + 1 if top == first else side):
                    _blend(f, sums + 256 * (i * side + j), 16 * (top + i), 16 * (first + j))
            for j in range(side):
                for i in range(j + 1 if top == first else 0, rows):
                    for quarter in range(4):
                        u, v = quarter // 2 * 8, quarter % 2 * 8
                        transpose8(mirror + 16 * v + u, 16, sums + 256 * (i * side + j) + 16 * u + v, 16)
                    _blend(f, mirror, 16 * (first + j), 16 * (top + i))

    return _GRAM.compile(work)


def prepare(
    problem: Problem, params: Params, left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: float
) -> Launch:
    steps, room, threads = [], 0, params["threads"]
    for axis, factor in enumerate((left, right)):
        size, depth = grad.shape[axis], grad.shape[1 - axis]
        shared = {"size": size, "depth": depth, "panels": -(-size // 16), "block": params["depth"]}
        outer, inner = sorted(factor.stride(), reverse=True)  # the update is symmetric, so either axis may be the rows
        reading = {"row_step": grad.stride(axis), "depth_step": grad.stride(1 - axis), **shared}
        pack = _pack(problem.dtype).bind(threads, **reading)
        pair = _pack_pairs().bind(threads, **reading) if FAST_BF16_DOTS and problem.dtype == "bf16" else None
        gram = _gram().bind(threads, row_step=outer, column_step=inner, tile=params["tile"], **shared)
        steps.append((pack, pair, gram, depth))
        room = max(room, 16 * shared["panels"] * depth)
    workspace = allocator((room,), (1,), torch.float32, params["huge_pages"])

    def launch(left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: float) -> None:
        packed, terms, tiny = workspace(), lerp_terms(weight), ctypes.c_int64(0)
        for factor, (pack, pair, gram, depth) in zip((left, right), steps, strict=True):
            if pair and not tiny:
                pair(grad.data_ptr(), packed.data_ptr(), ctypes.addressof(tiny))
            if not (paired := bool(pair and not tiny)):
                pack(grad.data_ptr(), packed.data_ptr(), 0)
            gram(factor.data_ptr(), packed.data_ptr(), -(-depth // 2) if paired else depth, paired, *terms)

    return launch
