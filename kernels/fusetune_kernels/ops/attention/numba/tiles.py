"""What the CPU kernels share: rows in and out of fp32, and products of fp32 blocks."""

from typing import Any

from fusetune_kernels.backends.numba.gemm import WIDE_TILES, multiply_tile
from fusetune_kernels.backends.numba.pointers import item_bytes, pointer
from fusetune_kernels.backends.numba.simd import (
    convert_row,
    load,
    prefetch,
    store,
    transpose8,
    zeros,
)
from fusetune_kernels.backends.numba.threads import inline, outline

LANES = 16  # the queries in a panel, which is stored as (channels or keys, LANES)
SPAN = 2 * LANES if WIDE_TILES else LANES  # the lanes that one product takes
KINDS = {"fp32": 0, "bf16": 1, "fp16": 2}
LOWEST = -3.4028234e38  # the running maximum starts here, not at -inf, so that hidden scores never give inf - inf
SHAPE_FIELDS = (
    "kind batch queries keys heads kv_heads group dim value_dim causal window scale:d sequences "
    "q_batch q_seq q_head q_dim k_batch k_seq k_head k_dim v_batch v_seq v_head v_dim"
)

_DEPTH = 128  # terms added one after another: their panel stays in the first-level cache, and rounding stays small
ROWS_AHEAD = 6


@inline
def aligned(address: int) -> Any:
    return pointer((address + 63) & -64, "fp32")


@inline
def paired(rows: int) -> int:
    """The rows that a product computes when `rows` are wanted: tiles of 6 and of 4 make any even number from 4."""
    return max((rows + 1) & -2, 4)


@outline
def fill(p: Any, count: int, value: float) -> None:
    """`count` is a multiple of LANES."""
    for i in range(0, count, LANES):
        store(p + i, zeros(16) + value)


@outline
def scale_panel(p: Any, count: int, by: Any) -> None:
    """Multiplies `count` elements, a multiple of LANES, by the lanes at `by`."""
    factor = load(by, zeros(16))
    for i in range(0, count, LANES):
        store(p + i, load(p + i, factor) * factor)


@inline
def _convert(to: Any, to_row: int, of: Any, of_row: int, of_step: int, rows: int, count: int, factor: float) -> None:
    whole, by = count & -8 if of_step == 1 else 0, zeros(8) + factor
    for _ in range(rows):
        for i in range(0, whole, 64 // item_bytes(of)):
            prefetch(of + ROWS_AHEAD * of_row + i)
        for i in range(0, whole, 8):
            store(to + i, load(of + i, by) * by)
        for i in range(whole, count):
            store(to + i, load(of + i * of_step, zeros(1)) * factor)
        to, of = to + to_row, of + of_row


@outline
def read_rows(
    to: Any, to_row: int, kind: int, base: int, at: int, row: int, step: int, rows: int, count: int, factor: float
) -> None:
    """Widens and scales rows of the tensor at address `base`, from its element `at`. Steps are in elements."""
    if kind == 0:
        _convert(to, to_row, pointer(base, "fp32") + at, row, step, rows, count, factor)
    elif kind == 1:
        _convert(to, to_row, pointer(base, "bf16") + at, row, step, rows, count, factor)
    else:
        _convert(to, to_row, pointer(base, "fp16") + at, row, step, rows, count, factor)


@outline
def write_row(kind: int, base: int, at: int, of: Any, count: int) -> None:
    if kind == 0:
        convert_row(pointer(base, "fp32") + at, of, count)
    elif kind == 1:
        convert_row(pointer(base, "bf16") + at, of, count)
    else:
        convert_row(pointer(base, "fp16") + at, of, count)


@outline
def transpose(to: Any, to_row: int, of: Any, of_row: int, rows: int, columns: int) -> None:
    """Of `rows` by `columns`, each rounded up to a multiple of 8."""
    for i in range(0, rows, 8):
        for j in range(0, columns, 8):
            transpose8(to + j * to_row + i, to_row, of + i * of_row + j, of_row)


@inline
def _wide_rows(rows: int, lanes: int) -> int:
    """The rows that tiles of 8 by two panels take. They leave none, or enough for `paired`."""
    return max((rows - 3 if rows % 8 else rows) & -8, 0) if lanes > LANES else 0


@outline
def multiply(into: Any, lefts: Any, rights: Any, rows: int, lanes: int, depth: int, add: int) -> None:
    """c (rows, lanes) is a (rows, depth) times b (depth, lanes), added to what it held if `add`. See `paired`.

    Each comes as a pointer and the step between rows. For c and b, the step to the second panel of a SPAN follows.
    """
    (c, c_row, c_next), (a, a_row), (b, b_row, b_next) = into, lefts, rights
    for k in range(0, depth, _DEPTH):
        wide, part, adding, left, right = 0, min(_DEPTH, depth - k), (add | k) != 0, a + k, b + k * b_row
        if WIDE_TILES:
            wide, both = _wide_rows(rows, lanes), (right, right + b_next)
            for i in range(0, wide, 8):
                to = c + i * c_row
                multiply_tile(8, (to, to + c_next), c_row, left + i * a_row, a_row, 1, both, b_row, part, adding)
        for panel in range(lanes // LANES):
            i, to, of = wide, c + panel * c_next, right + panel * b_next
            while i < rows:
                if rows - i > 8 or 4 < rows - i <= 6:
                    multiply_tile(6, to + i * c_row, c_row, left + i * a_row, a_row, 1, of, b_row, part, adding)
                    i += 6
                else:
                    multiply_tile(4, to + i * c_row, c_row, left + i * a_row, a_row, 1, of, b_row, part, adding)
                    i += 4


@outline
def add_transposed(panels: Any, row: int, a: Any, rights: Any, rows: int, lanes: int, depth: int) -> None:
    """Adds the transpose of a (depth, rows) times b (depth, lanes) to panels of `row` channels. See `multiply`.

    `row` is also the step between the rows of a.
    """
    wide, (b, b_row, b_next) = 0, rights
    if WIDE_TILES:
        wide = _wide_rows(rows, lanes)
        for i in range(0, wide, 8):
            to = panels + i * LANES
            multiply_tile(8, (to, to + row * LANES), 16, a + i, 1, row, (b, b + b_next), b_row, depth, True)
    for panel in range(lanes // LANES):
        i, to, of = wide, panels + panel * row * LANES, b + panel * b_next
        while i < rows:
            if rows - i > 8 or 4 < rows - i <= 6:
                multiply_tile(6, to + i * LANES, 16, a + i, 1, row, of, b_row, depth, True)
                i += 6
            else:
                multiply_tile(4, to + i * LANES, 16, a + i, 1, row, of, b_row, depth, True)
                i += 4
