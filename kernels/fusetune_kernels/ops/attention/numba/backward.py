"""The backward pass on the CPU, in the forward pass's layout. Each block of weights is recomputed once.

A thread takes one head of k and v in one sequence, so it alone adds to their gradients, always in the same order. To
use more threads than that, the tiles of rows are dealt into `splits`, whose sums are added afterwards.
"""

import math
from functools import cache
from typing import Any

from fusetune_kernels.backends.numba.exp import exp
from fusetune_kernels.backends.numba.pointers import pointer
from fusetune_kernels.backends.numba.simd import fma, load, store, total, zeros
from fusetune_kernels.backends.numba.target import FAST_BF16_DOTS
from fusetune_kernels.backends.numba.threads import Frame, Task, inline, next_item, outline, tally
from fusetune_kernels.ops.attention.numba import pairs
from fusetune_kernels.ops.attention.numba.masks import (
    bound_rows,
    count_real,
    hide,
    is_real,
    locate,
    mask_of,
    panel_keys,
    stage_keys,
)
from fusetune_kernels.ops.attention.numba.tiles import (
    LANES,
    SHAPE_FIELDS,
    SPAN,
    add_transposed,
    aligned,
    fill,
    multiply,
    paired,
    read_rows,
    scale_panel,
    transpose,
    write_row,
)

_STRIP = 24  # keys whose weights stay in the first-level cache while their gradients are summed
_SPARE_KEYS = 4  # see `paired`

_FRAME = Frame(
    each_call="slots q k v q_ends k_ends key_mask out lse dout dlse dq dk dv space",
    fixed=f"{SHAPE_FIELDS} dout_batch dout_seq dout_head dout_dim dim_row value_row tile block splits sums_kind "
    "tile_space thread_space dots",
)


def tile_space(dim_row: int, value_row: int, tile: int, block: int) -> int:
    """The floats that `_tile` lays out."""
    return (2 * tile + block) * (dim_row + value_row) + (tile + block) * dim_row + 4 * tile + 2 * block * (tile | LANES)


def sums_space(dim_row: int, value_row: int, keys: int) -> int:
    return (keys + _SPARE_KEYS) * (dim_row + value_row)


@outline
def _dot(a: Any, b: Any, count: int) -> float:
    lanes = zeros(16)
    for i in range(0, count - 15, 16):
        lanes = fma(load(a + i, lanes), load(b + i, lanes), lanes)
    result = 1.0 * total(lanes)
    for i in range(count & -16, count):
        result += 1.0 * a[i] * b[i]
    return float(result)


@outline
def _weigh(weights: Any, slopes: Any, row: int, count: int, lses: Any, deltas: Any) -> None:
    """Turns a panel's scores into weights, and the weights' gradients into the scores'."""
    lse, delta = load(lses, zeros(16)), load(deltas, zeros(16))
    for j in range(count):
        weight = exp(load(weights + j * row, lse) - lse)
        store(weights + j * row, weight)
        store(slopes + j * row, weight * (load(slopes + j * row, lse) - delta))


@outline
def _clear(weights: Any, slopes: Any, row: int, start: int, end: int) -> None:
    for j in range(start, end):
        store(weights + j * row, zeros(16))
        store(slopes + j * row, zeros(16))


@inline
def _add_strip(sums: Any, weights: Any, of: Any, row: int, channels: int, keys: int, depth: int) -> None:
    for i in range(0, channels, SPAN):
        lanes = SPAN if channels - i > LANES else LANES
        multiply((sums + i, row, LANES), weights, (of + i, row, LANES), keys, lanes, depth, 1)


@outline
def _tile(f: Any, space: Any, dk: Any, dv: Any, sequence: int, kv_head: int, first: int, dots: bool) -> bool:
    """Writes dq for the rows from `first`, and adds their share to the sums `dk` and `dv` of the real keys.

    Returns False if those sums must be started again without `dots`.
    """
    entry, q_first, queries, k_first, _ = locate(f, sequence)
    group, dim_row, value_row, tile_row = f.group, f.dim_row, f.value_row, f.tile | LANES
    rows = min(f.tile, queries * group - first)
    q_rows, q_panels, dq_panels = space, space + f.tile * dim_row, space + 2 * f.tile * dim_row
    dout_rows = dq_panels + f.tile * dim_row
    dout_panels = dout_rows + f.tile * value_row
    k_block = dout_panels + f.tile * value_row
    v_block = k_block + f.block * dim_row
    lses = v_block + f.block * value_row
    deltas, starts, ends, weights = lses + f.tile, lses + 2 * f.tile, lses + 3 * f.tile, lses + 4 * f.tile
    slopes, k_pairs = weights + f.block * tile_row, weights + 2 * f.block * tile_row

    for i in range((rows + LANES - 1) & -LANES):
        row = first + min(i, rows - 1)  # spare lanes repeat the last row, and are left out of dk and dv
        token, head = q_first + row // group, kv_head * group + row % group
        q_at = entry * f.q_batch + token * f.q_seq + head * f.q_head
        read_rows(q_rows + i * dim_row, 0, f.kind, f.q, q_at, f.q_seq, f.q_dim, 1, f.dim, f.scale)
        at = entry * f.dout_batch + token * f.dout_seq + head * f.dout_head
        read_rows(dout_rows + i * value_row, 0, f.kind, f.dout, at, f.dout_seq, f.dout_dim, 1, f.value_dim, 1.0)
        if FAST_BF16_DOTS:
            panel, lane = i & -LANES, i % LANES
            if dots and not (
                pairs.read_lane(q_panels + panel * dim_row + lane, f.q, q_at, f.dim)
                and pairs.read_lane(dout_panels + panel * value_row + lane, f.dout, at, f.value_dim)
            ):
                return False
        at = ((entry * f.queries + token) * f.heads + head) * f.value_dim
        read_rows(v_block, 0, f.kind, f.out, at, f.heads * f.value_dim, 1, 1, f.value_dim, 1.0)
        at = (entry * f.heads + head) * f.queries + token
        delta = _dot(dout_rows + i * value_row, v_block, f.value_dim) - (pointer(f.dlse, "fp32")[at] if f.dlse else 0)
        lses[i], deltas[i] = pointer(f.lse, "fp32")[at], delta
        if lses[i] == -math.inf:
            lses[i], deltas[i] = 0.0, 0.0
            fill(q_rows + i * dim_row, dim_row, 0.0)  # it sees no key, and may be padding that holds anything
    for panel in range(0, rows, LANES):
        lanes = 0 if dots else LANES
        transpose(q_panels + panel * dim_row, LANES, q_rows + panel * dim_row, dim_row, lanes, f.dim)
        transpose(dout_panels + panel * value_row, LANES, dout_rows + panel * value_row, value_row, lanes, f.value_dim)
        fill(dq_panels + panel * dim_row, LANES * f.dim, 0.0)

    key, reach = bound_rows(f, starts, ends, sequence, first, rows)
    passed = count_real(mask_of(f, entry, k_first), 0, key)
    key, seen, skipped, begun = k_first + key, int(ends[rows - 1]) + reach, 0, 0
    for start in range(0, seen, f.block):
        staged = min(f.block, seen - start)
        if FAST_BF16_DOTS:
            k_head = f.k + 2 * (entry * f.k_batch + kv_head * f.k_head)
            v_head = f.v + 2 * (entry * f.v_batch + kv_head * f.v_head)
            if dots and not (
                pairs.read_keys(f, k_pairs, dim_row, k_head, f.k_seq, f.dim, entry, key, staged)
                and pairs.read_keys(f, v_block, value_row, v_head, f.v_seq, f.value_dim, entry, key, staged)
            ):
                return False
        key = stage_keys(f, k_block, v_block, entry, kv_head, key, staged, (True, not dots))
        for span in range(0, rows, SPAN):
            lanes = min(SPAN, (rows - span + LANES - 1) & -LANES)
            low, high = panel_keys(starts + span, ends + span, lanes, start, reach, staged)
            if high <= 0 or low >= staged:
                continue
            count, at = high - low, span + low * tile_row
            k, v, gradients = k_block + low * dim_row, v_block + low * value_row, (slopes + at, tile_row, LANES)
            if not dots:
                q = q_panels + span * dim_row, LANES, LANES * dim_row
                dout = dout_panels + span * value_row, LANES, LANES * value_row
                multiply((weights + at, tile_row, LANES), (k, dim_row), q, count, lanes, f.dim, 0)
                multiply(gradients, (v, value_row), dout, count, lanes, f.value_dim, 0)
            for panel in range(span, span + lanes, LANES):
                w, s = weights + panel + low * tile_row, slopes + panel + low * tile_row
                if FAST_BF16_DOTS and dots:
                    paired_k = k_pairs + low * dim_row
                    pairs.multiply(w, tile_row, paired_k, dim_row, q_panels + panel * dim_row, count, f.dim, f.scale)
                    pairs.multiply(s, tile_row, v, value_row, dout_panels + panel * value_row, count, f.value_dim, 1.0)
                hide(w, tile_row, count, starts + panel, ends + panel, start + low, reach)
                _weigh(w, s, tile_row, count, lses + panel, deltas + panel)
                _clear(w, s, tile_row, -min(low, _STRIP), 0)  # a strip reads this far to either side
                _clear(w, s, tile_row, count, min(f.block - low, count + _STRIP + _SPARE_KEYS))
            if count > 0:
                add_transposed(dq_panels + span * dim_row, dim_row, k, gradients, f.dim, lanes, count)
        for j in range(0, staged, _STRIP):
            count = min(_STRIP, staged - j)
            while skipped < rows and int(ends[skipped]) + reach <= start + j:  # rows that see none of these keys
                skipped += 1
            while begun < rows and int(starts[begun]) < start + j + count:
                begun += 1
            w, s, depth = weights + j * tile_row + skipped, slopes + j * tile_row + skipped, begun - skipped
            place, count = passed + start + j, paired(count)
            douts, qs = dout_rows + skipped * value_row, q_rows + skipped * dim_row
            _add_strip(dv + place * value_row, (w, tile_row), douts, value_row, f.value_dim, count, depth)
            _add_strip(dk + place * dim_row, (s, tile_row), qs, dim_row, f.dim, count, depth)

    fill(deltas, LANES, f.scale)
    for panel in range(0, rows, LANES):
        scale_panel(dq_panels + panel * dim_row, LANES * f.dim, deltas)
        transpose(q_rows, dim_row, dq_panels + panel * dim_row, LANES, f.dim, LANES)
        for lane in range(min(LANES, rows - panel)):
            row = first + panel + lane
            at = ((entry * f.queries + q_first + row // group) * f.heads + kv_head * group + row % group) * f.dim
            write_row(f.kind, f.dq, at, q_rows + lane * dim_row, f.dim)
    return True


@cache
def task() -> Task:
    def work(f: Any) -> None:
        space = aligned(f.space) + tally(f, 0) * f.thread_space
        while True:
            item = next_item(f)
            if item >= (f.sequences + 1 if f.q_ends else f.batch) * f.kv_heads * f.splits:
                break
            split, kv_head, sequence = item % f.splits, item // f.splits % f.kv_heads, item // f.splits // f.kv_heads
            entry, _, queries, k_first, keys = locate(f, sequence)
            dk = space + f.tile_space
            dv = dk + (keys + _SPARE_KEYS) * f.dim_row
            dots, done = f.dots != 0, False
            while not done:
                fill(dk, (keys + _SPARE_KEYS) * (f.dim_row + f.value_row), 0.0)
                done = True
                for tile in range(-(-queries * f.group // f.tile)):
                    turn = tile % (2 * f.splits)  # dealt back and forth, which evens out a causal mask
                    if done and min(turn, 2 * f.splits - 1 - turn) == split:
                        done = _tile(f, space, dk, dv, sequence, kv_head, tile * f.tile, dots)
                dots = False
            mask, real = mask_of(f, entry, k_first), 0
            fill(space, max(f.dim_row, f.value_row), 0.0)  # the gradient of a padded key
            for j in range(keys):
                at = ((split * f.batch + entry) * f.keys + k_first + j) * f.kv_heads + kv_head
                k_sums, v_sums = space, space
                if is_real(mask, j):
                    k_sums, v_sums, real = dk + real * f.dim_row, dv + real * f.value_row, real + 1
                write_row(f.sums_kind, f.dk, at * f.dim, k_sums, f.dim)
                write_row(f.sums_kind, f.dv, at * f.value_dim, v_sums, f.value_dim)

    return _FRAME.compile(work)
