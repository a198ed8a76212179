"""The backward pass in Triton.

A fixed number of programs walk over the tiles, each with its own float32 sums for the weight and the bias. A second
kernel adds those sums in order. With more than one stage, a program fetches its next tiles while it works on this one.
"""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import multiple
from fusetune_kernels.ops.norm.triton.rows import COUNTS, aligned, locate, read, row_sum, scale


@triton.jit
def _normalized(
    values: tl.tensor, stats: tl.tensor, place: tl.tensor, rows: tl.tensor, live: tl.tensor, CENTERED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Padding is not zero in the result, so it must only ever be multiplied by the gradient's padding."""
    rstd = tl.load(stats + (place + rows if CENTERED else place), live, other=0.0)
    if CENTERED:
        values -= tl.load(stats + place, live, other=0.0)
    return values * rstd, rstd


@triton.jit(do_not_specialize=COUNTS)
def norm_row_means(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, stats: tl.tensor, means: tl.tensor,
    rows: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    x_outer: tl.tensor, x_middle: tl.tensor, x_inner: tl.tensor, x_column: tl.tensor,
    grad_outer: tl.tensor, grad_middle: tl.tensor, grad_inner: tl.tensor, grad_column: tl.tensor,
    out_outer: tl.tensor, out_middle: tl.tensor, out_inner: tl.tensor,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROUNDING: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    X_ALONG: tl.constexpr, X_ACROSS: tl.constexpr, GRAD_ALONG: tl.constexpr, GRAD_ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    """For rows wider than a tile: the means of grad * w * the normalised x, and of grad * w."""
    inner = multiple(inner, UNIT)
    x_outer, x_middle, x_inner, x_column = aligned(x_outer, x_middle, x_inner, x_column, X_ALONG, X_ACROSS)
    grad_outer, grad_middle, grad_inner, grad_column = aligned(
        grad_outer, grad_middle, grad_inner, grad_column, GRAD_ALONG, GRAD_ACROSS
    )
    i, j, k = locate(tl.program_id(0), middle, inner, ROWS)
    live, place = k < inner, i * out_outer + j * out_middle + k * out_inner
    slope, shift = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        mask = live & (column < WIDTH)
        values = read(x + (i * x_outer + j * x_middle + k * x_inner), column, x_column, mask)
        scaled = read(grad + (i * grad_outer + j * grad_middle + k * grad_inner), column, grad_column, mask)
        if weight is not None:
            scaled *= scale(weight, column, WIDTH, ROUNDING)
        slope += scaled * _normalized(values, stats, place, rows, live, CENTERED)[0]
        shift += scaled
    tl.store(means + place, tl.div_rn(row_sum(slope), WIDTH * 1.0), live)
    if CENTERED:
        tl.store(means + place + rows, tl.div_rn(row_sum(shift), WIDTH * 1.0), live)


@triton.jit
def _tile(
    tile: tl.tensor, column: tl.tensor, d_weight: tl.tensor, d_bias: tl.tensor,
    x: tl.tensor, weight: tl.tensor, added: tl.tensor, grad: tl.tensor, stats: tl.tensor, means: tl.tensor,
    dx: tl.tensor, rows: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    x_outer: tl.tensor, x_middle: tl.tensor, x_inner: tl.tensor, x_column: tl.tensor,
    added_outer: tl.tensor, added_middle: tl.tensor, added_inner: tl.tensor, added_column: tl.tensor,
    grad_outer: tl.tensor, grad_middle: tl.tensor, grad_inner: tl.tensor, grad_column: tl.tensor,
    out_outer: tl.tensor, out_middle: tl.tensor, out_inner: tl.tensor,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROUNDING: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Stores one tile of dx, and returns the program's sums with that tile added."""
    i, j, k = locate(tile, middle, inner, ROWS)
    live, place = k < inner, i * out_outer + j * out_middle + k * out_inner
    mask = live & (column < WIDTH)
    values = read(x + (i * x_outer + j * x_middle + k * x_inner), column, x_column, mask)
    g = read(grad + (i * grad_outer + j * grad_middle + k * grad_inner), column, grad_column, mask)
    n, rstd = _normalized(values, stats, place, rows, live, CENTERED)
    d_weight += g * (n.to(x.dtype.element_ty).to(tl.float32) if ROUNDING == "llama" else n)
    d_bias += g
    if weight is not None:
        g *= scale(weight, column, WIDTH, ROUNDING)
    if means is None:
        slope = tl.div_rn(row_sum(g * n), WIDTH * 1.0)
        if CENTERED:
            g -= tl.div_rn(row_sum(g), WIDTH * 1.0)
    else:
        slope = tl.load(means + place, live, other=0.0)
        if CENTERED:
            g -= tl.load(means + place + rows, live, other=0.0)
    result = (g - n * slope) * rstd
    if added is not None:
        result += read(added + (i * added_outer + j * added_middle + k * added_inner), column, added_column, mask)
    tl.store(dx + place * WIDTH + column, result.to(dx.dtype.element_ty), mask)
    return d_weight, d_bias


@triton.jit(do_not_specialize=COUNTS)
def norm_backward(
    x: tl.tensor, weight: tl.tensor, added: tl.tensor, grad: tl.tensor, stats: tl.tensor, means: tl.tensor,
    dx: tl.tensor, sums: tl.tensor,
    rows: tl.tensor, tiles: tl.tensor, programs: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    x_outer: tl.tensor, x_middle: tl.tensor, x_inner: tl.tensor, x_column: tl.tensor,
    added_outer: tl.tensor, added_middle: tl.tensor, added_inner: tl.tensor, added_column: tl.tensor,
    grad_outer: tl.tensor, grad_middle: tl.tensor, grad_inner: tl.tensor, grad_column: tl.tensor,
    out_outer: tl.tensor, out_middle: tl.tensor, out_inner: tl.tensor,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROUNDING: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    UNIT: tl.constexpr, SUMS: tl.constexpr, STAGES: tl.constexpr, X_ALONG: tl.constexpr, X_ACROSS: tl.constexpr,
    GRAD_ALONG: tl.constexpr, GRAD_ACROSS: tl.constexpr, ADDED_ALONG: tl.constexpr, ADDED_ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    inner = multiple(inner, UNIT)
    x_outer, x_middle, x_inner, x_column = aligned(x_outer, x_middle, x_inner, x_column, X_ALONG, X_ACROSS)
    grad_outer, grad_middle, grad_inner, grad_column = aligned(
        grad_outer, grad_middle, grad_inner, grad_column, GRAD_ALONG, GRAD_ACROSS
    )
    added_outer, added_middle, added_inner, added_column = aligned(
        added_outer, added_middle, added_inner, added_column, ADDED_ALONG, ADDED_ACROSS
    )
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0) // blocks
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    d_weight, d_bias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    tile = program + tiles * 0  # as wide an integer as `tiles`
    if STAGES == 1:  # Triton 3.6 cannot interpret a `for` with run-time bounds under NumPy 2.4
        while tile < tiles:
            d_weight, d_bias = _tile(
                tile, column, d_weight, d_bias, x, weight, added, grad, stats, means, dx, rows, middle, inner,
                x_outer, x_middle, x_inner, x_column, added_outer, added_middle, added_inner, added_column,
                grad_outer, grad_middle, grad_inner, grad_column, out_outer, out_middle, out_inner,
                WIDTH, CENTERED, ROUNDING, ROWS,
            )  # fmt: skip
            tile += programs
    else:  # Triton pipelines only a `for`
        for each in tl.range(tile, tiles, programs, num_stages=STAGES):
            d_weight, d_bias = _tile(
                each, column, d_weight, d_bias, x, weight, added, grad, stats, means, dx, rows, middle, inner,
                x_outer, x_middle, x_inner, x_column, added_outer, added_middle, added_inner, added_column,
                grad_outer, grad_middle, grad_inner, grad_column, out_outer, out_middle, out_inner,
                WIDTH, CENTERED, ROUNDING, ROWS,
            )  # fmt: skip
    if SUMS > 0:
        mine = sums + program.to(tl.int64) * (SUMS * WIDTH) + column
        tl.store(mine, tl.sum(d_weight, 0)[None, :], column < WIDTH)
        if SUMS > 1:
            tl.store(mine + WIDTH, tl.sum(d_bias, 0)[None, :], column < WIDTH)


@triton.jit
def _add_parts(
    sums: tl.tensor, target: tl.tensor, programs: tl.tensor,
    WIDTH: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    running, start = tl.zeros((PARTS, COLUMNS), tl.float32), programs * 0
    while start < programs:
        part = start + tl.arange(0, PARTS)[:, None]
        mask = (part < programs) & (column[None, :] < WIDTH)
        running += tl.load(sums + part.to(tl.int64) * STEP + column[None, :], mask, other=0.0)
        start += PARTS
    tl.store(target + column, tl.sum(running, 0).to(target.dtype.element_ty), column < WIDTH)


@triton.jit(do_not_specialize=COUNTS)
def norm_add_sums(
    sums: tl.tensor, d_weight: tl.tensor, d_bias: tl.tensor, programs: tl.tensor,
    WIDTH: tl.constexpr, SUMS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if d_weight is not None:
        _add_parts(sums, d_weight, programs, WIDTH, SUMS * WIDTH, PARTS, COLUMNS)
    if d_bias is not None:
        _add_parts(sums + WIDTH, d_bias, programs, WIDTH, SUMS * WIDTH, PARTS, COLUMNS)
