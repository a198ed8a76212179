"""The forward pass on the CPU.

A thread takes a tile of rows, each a token and one head of a group, and walks over blocks of their keys. Scores and
outputs are held transposed, a row to a lane. So the softmax needs no sum across lanes, k and v are never transposed,
and the causal mask and the window skip work for every 16 or 32 rows.
"""

import math
from functools import cache
from typing import Any

from fusetune_kernels.backends.numba.exp import exp
from fusetune_kernels.backends.numba.pointers import pointer
from fusetune_kernels.backends.numba.simd import all_equal, load, store, where_less, zeros
from fusetune_kernels.backends.numba.target import FAST_BF16_DOTS
from fusetune_kernels.backends.numba.threads import Frame, Task, next_item, outline, tally
from fusetune_kernels.ops.attention.numba import pairs
from fusetune_kernels.ops.attention.numba.masks import bound_rows, hide, locate, panel_keys, stage_keys
from fusetune_kernels.ops.attention.numba.tiles import (
    LANES,
    LOWEST,
    SHAPE_FIELDS,
    SPAN,
    add_transposed,
    aligned,
    fill,
    multiply,
    read_rows,
    scale_panel,
    transpose,
    write_row,
)

_FRAME = Frame(
    each_call="slots q k v q_ends k_ends key_mask out lse space",
    fixed=f"{SHAPE_FIELDS} dim_row value_row tile block tiles thread_space dots",
)


def thread_space(dim_row: int, value_row: int, tile: int, block: int) -> int:
    """The floats that one thread needs, as `_attend` lays them out."""
    return (tile + block + LANES) * (dim_row + value_row) + 4 * tile + block * SPAN + LANES


@outline
def _softmax(scores: Any, count: int, top: Any, total: Any, out: Any, out_size: int, spare: Any) -> None:
    """Turns one panel's scores into weights, and brings its running sums to the new maximum."""
    old = load(top, zeros(16))
    new = old
    for j in range(count):
        score = load(scores + j * LANES, old)
        new = where_less(new, score, score, new)
    even, odd = zeros(16), zeros(16)
    for j in range(count):
        weight = exp(load(scores + j * LANES, old) - new)
        store(scores + j * LANES, weight)
        even, odd = odd, even + weight
    kept = exp(old - new)
    store(total, load(total, old) * kept + (even + odd))
    if not all_equal(old, new):
        store(top, new)
        store(spare, kept)
        scale_panel(out, out_size, spare)


@outline
def _attend(f: Any, space: Any, sequence: int, kv_head: int, tile: int, dots: bool) -> bool:
    """Returns False, with nothing written, if it must be done again without `dots`."""
    entry, q_first, queries, k_first, _ = locate(f, sequence)
    group, dim_row, value_row, first = f.group, f.dim_row, f.value_row, tile * f.tile
    rows = min(f.tile, queries * group - first)
    if rows <= 0:
        return True
    q_panels = space
    out_panels = q_panels + f.tile * dim_row
    k_block = out_panels + f.tile * value_row
    v_block = k_block + f.block * dim_row
    stage = v_block + f.block * value_row
    tops = stage + LANES * (dim_row + value_row)
    totals, starts, ends, spare = tops + f.tile, tops + 2 * f.tile, tops + 3 * f.tile, tops + 4 * f.tile
    scores, padded = spare + LANES, (rows + LANES - 1) & -LANES

    for panel in range(0, rows, LANES):
        for lane in range(LANES):
            row = first + min(panel + lane, rows - 1)  # spare lanes repeat the last row
            token, head = row // group, kv_head * group + row % group
            at = entry * f.q_batch + (q_first + token) * f.q_seq + head * f.q_head
            if FAST_BF16_DOTS and dots and not pairs.read_lane(q_panels + panel * dim_row + lane, f.q, at, f.dim):
                return False
            if not dots:
                read_rows(stage + lane * dim_row, 0, f.kind, f.q, at, f.q_seq, f.q_dim, 1, f.dim, f.scale)
        transpose(q_panels + panel * dim_row, LANES, stage, dim_row, LANES, 0 if dots else f.dim)
        fill(out_panels + panel * value_row, LANES * f.value_dim, 0.0)
    fill(tops, padded, LOWEST)
    fill(totals, padded, 0.0)

    key, reach = bound_rows(f, starts, ends, sequence, first, rows)
    key, seen = k_first + key, int(ends[rows - 1]) + reach
    for start in range(0, seen, f.block):
        staged = min(f.block, seen - start)
        if FAST_BF16_DOTS:
            head = f.k + 2 * (entry * f.k_batch + kv_head * f.k_head)
            if dots and not pairs.read_keys(f, k_block, dim_row, head, f.k_seq, f.dim, entry, key, staged):
                return False
        key = stage_keys(f, k_block, v_block, entry, kv_head, key, staged, (not dots, True))
        for span in range(0, rows, SPAN):
            lanes, apart = min(SPAN, padded - span), f.block * LANES
            low, high = panel_keys(starts + span, ends + span, lanes, start, reach, staged)
            count, k, q = high - low, k_block + low * dim_row, q_panels + span * dim_row
            if count <= 0:
                continue
            if not dots:
                multiply((scores, LANES, apart), (k, dim_row), (q, LANES, LANES * dim_row), count, lanes, f.dim, 0)
            for panel in range(span, span + lanes, LANES):
                own, out = scores + (panel - span) * f.block, out_panels + panel * value_row
                if FAST_BF16_DOTS and dots:
                    pairs.multiply(own, LANES, k, dim_row, q_panels + panel * dim_row, count, f.dim, f.scale)
                hide(own, LANES, count, starts + panel, ends + panel, start + low, reach)
                _softmax(own, count, tops + panel, totals + panel, out, LANES * f.value_dim, spare)
            out, v = out_panels + span * value_row, v_block + low * value_row
            add_transposed(out, value_row, v, (scores, LANES, apart), f.value_dim, lanes, count)

    for panel in range(0, rows, LANES):
        out, total = out_panels + panel * value_row, load(totals + panel, zeros(16))
        total = where_less(total, 0.5, 1.0, total)  # a row that saw any key has a total of 1 or more
        for i in range(0, LANES * f.value_dim, LANES):
            store(out + i, load(out + i, total) / total)
        transpose(stage, value_row, out, LANES, f.value_dim, LANES)
        for lane in range(min(LANES, rows - panel)):
            row = first + panel + lane
            token, head = q_first + row // group, kv_head * group + row % group
            at = ((entry * f.queries + token) * f.heads + head) * f.value_dim
            write_row(f.kind, f.out, at, stage + lane * value_row, f.value_dim)
            lse = tops[panel + lane] + math.log(1.0 * totals[panel + lane])
            pointer(f.lse, "fp32")[(entry * f.heads + head) * f.queries + token] = lse
    return True


@cache
def task() -> Task:
    def work(f: Any) -> None:
        space = aligned(f.space) + tally(f, 0) * f.thread_space
        while True:
            item = next_item(f)
            if item >= f.batch * f.kv_heads * f.tiles:
                break
            unit, tile = item // f.tiles, f.tiles - 1 - item % f.tiles  # under a causal mask the last tile is longest
            sequence = unit // f.kv_heads
            if f.q_ends:  # sequence s has the tiles from ends[s] * group // tile + s
                ends, beyond = pointer(f.q_ends, "i64"), f.sequences + 1
                while beyond - sequence > 1:
                    middle = (sequence + beyond) >> 1
                    if ends[middle] * f.group // f.tile + middle <= tile:
                        sequence = middle
                    else:
                        beyond = middle
                tile -= ends[sequence] * f.group // f.tile + sequence
            dots = f.dots != 0
            while not _attend(f, space, sequence, unit % f.kv_heads, tile, dots):
                dots = False

    return _FRAME.compile(work)
