"""What the CPU kernels share: rows in and out of fp32, and products of fp32 blocks."""

from typing import Any

from fusetune_kernels.backends.numba.gemm import TALL_TILES, multiply_tile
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


@outline
def multiply(c: Any, c_row: int, a: Any, a_row: int, b: Any, b_row: int, rows: int, depth: int, add: int) -> None:
    """c (rows, LANES) is a (rows, depth) times b (depth, LANES), added to what it held if `add`. See `paired`."""
    for k in range(0, depth, _DEPTH):
        i, part, adding = 0, min(_DEPTH, depth - k), (add | k) != 0
        if TALL_TILES:
            while rows - i > 10 or rows - i == 8:
                multiply_tile(8, c + i * c_row, c_row, a + i * a_row + k, a_row, 1, b + k * b_row, b_row, part, adding)
                i += 8
        while i < rows:
            if rows - i > 8 or 4 < rows - i <= 6:
                multiply_tile(6, c + i * c_row, c_row, a + i * a_row + k, a_row, 1, b + k * b_row, b_row, part, adding)
                i += 6
            else:
                multiply_tile(4, c + i * c_row, c_row, a + i * a_row + k, a_row, 1, b + k * b_row, b_row, part, adding)
                i += 4


@outline
def add_transposed(panel: Any, a: Any, a_row: int, b: Any, b_row: int, rows: int, depth: int) -> None:
    """Adds the transpose of a (depth, rows) times b (depth, LANES) to a panel. See `paired`."""
    i = 0
    if TALL_TILES:
        while rows - i > 18 or rows - i == 16:
            multiply_tile(16, panel + i * LANES, 16, a + i, 1, a_row, b, b_row, depth, True)
            i += 16
    while i < rows:
        if rows - i > 8 or 4 < rows - i <= 6:
            multiply_tile(6, panel + i * LANES, 16, a + i, 1, a_row, b, b_row, depth, True)
            i += 6
        else:
            multiply_tile(4, panel + i * LANES, 16, a + i, 1, a_row, b, b_row, depth, True)
            i += 4
