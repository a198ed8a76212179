"""The forward pass for a few rows a head, as in decoding. Memory is the limit, so k and v are read once, in place.

A thread takes some heads and one split of the keys. It goes through all its heads for each short block of keys, which
follows memory when heads are stored inside positions. A block holds adjacent real keys, so padding is never read.

Each row of each split keeps a state of `state` floats: its running maximum (16 equal lanes), its running total
(16 lanes to be summed), its output and its scaled query.
"""

import math
from functools import cache
from typing import Any

from fusetune_kernels.backends.numba.exp import exp
from fusetune_kernels.backends.numba.pointers import item_bytes, native, pointer, scratch
from fusetune_kernels.backends.numba.simd import (
    all_equal,
    broadcast,
    fma,
    fold,
    lanewise,
    load,
    prefetch,
    shuffle,
    store,
    total,
    where_less,
    width,
    zeros,
)
from fusetune_kernels.backends.numba.threads import Frame, Task, inline, next_item, outline, tally
from fusetune_kernels.ops.attention.numba.masks import band, is_real, mask_of, next_run
from fusetune_kernels.ops.attention.numba.tiles import (
    LANES,
    LOWEST,
    SHAPE_FIELDS,
    aligned,
    fill,
    read_rows,
    scale_panel,
    write_row,
)

_ROW = 128  # floats between the scores of two rows, and so the largest block
_SCORE_BYTES = 4 * (4 * _ROW + LANES)
_TOTAL, _OUT = LANES, 2 * LANES

_FRAME = Frame(
    each_call="finished q k v q_ends k_ends key_mask out lse space",
    fixed=f"{SHAPE_FIELDS} rows state block together splits",
)


def states(rows: int, dim: int, value_dim: int) -> tuple[int, int]:
    """The states that a head has, and the floats in each. More than two rows are taken four at a time."""
    return rows if rows <= 2 else -(-rows // 4) * 4, _OUT + value_dim + -(-dim // LANES) * LANES


@native
def _totals(_: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> Any:
    """The sum of each of eight 8-lane vectors, as one vector."""

    def body(to: Any, *parts: Any) -> Any:
        neighbours = [0, 2, 8, 10, 4, 6, 12, 14]
        for lanes, apart in ((neighbours, 1), (neighbours, 1), ([0, 1, 2, 3, 8, 9, 10, 11], 4)):
            parts = tuple(
                to.fadd(shuffle(to, x, y, lanes), shuffle(to, x, y, [lane + apart for lane in lanes]))
                for x, y in zip(parts[::2], parts[1::2], strict=True)
            )
        return parts[0]

    return lanewise(body, a, b, c, d, e, f, g, h)


@native
def _largest(_: Any, v: Any) -> Any:
    """The largest lane, in every lane. None may be NaN."""
    return lanewise(
        lambda b, x: broadcast(b, fold(b, x, lambda p, q: b.select(b.fcmp_ordered("<", p, q), q, p)), v.lanes), v
    )


@inline
def _ask_for(p: Any, count: int) -> None:
    for i in range(0, count, 64 // item_bytes(p)):
        prefetch(p + i)


@outline
def _score_one(f: Any, scores: Any, q: Any, k: Any, count: int, v: Any) -> None:
    """One row against eight keys at a time. It also asks the cache for those keys' values."""
    step, last, dim = f.k_seq, count - 1, f.dim
    for j in range(0, count, 8):
        for i in range(j, j + 8):
            _ask_for(v + i * f.v_seq, f.value_dim)
        k0, k1, k2 = k + j * step, k + min(j + 1, last) * step, k + min(j + 2, last) * step
        k3, k4, k5 = k + min(j + 3, last) * step, k + min(j + 4, last) * step, k + min(j + 5, last) * step
        k6, k7 = k + min(j + 6, last) * step, k + min(j + 7, last) * step
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros(8)
        for i in range(0, dim, 8):
            x = load(q + i, s0)
            s0, s1, s2 = fma(x, load(k0 + i, x), s0), fma(x, load(k1 + i, x), s1), fma(x, load(k2 + i, x), s2)
            s3, s4, s5 = fma(x, load(k3 + i, x), s3), fma(x, load(k4 + i, x), s4), fma(x, load(k5 + i, x), s5)
            s6, s7 = fma(x, load(k6 + i, x), s6), fma(x, load(k7 + i, x), s7)
        store(scores + j, _totals(s0, s1, s2, s3, s4, s5, s6, s7))


@outline
def _score_four(f: Any, scores: Any, q: Any, k: Any, count: int, v: Any) -> None:
    """Four rows against two keys at a time."""
    q1, q2, q3, sums, dim = q + f.state, q + 2 * f.state, q + 3 * f.state, scores + 4 * _ROW, f.dim
    for j in range(0, count, 2):
        _ask_for(v + j * f.v_seq, f.value_dim)
        _ask_for(v + (j + 1) * f.v_seq, f.value_dim)
        k0, k1 = k + j * f.k_seq, k + min(j + 1, count - 1) * f.k_seq
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros(8)
        for i in range(0, dim, 8):
            x, y = load(k0 + i, s0), load(k1 + i, s0)
            a, b, c, d = load(q + i, x), load(q1 + i, x), load(q2 + i, x), load(q3 + i, x)
            s0, s1, s2, s3 = fma(a, x, s0), fma(a, y, s1), fma(b, x, s2), fma(b, y, s3)
            s4, s5, s6, s7 = fma(c, x, s4), fma(c, y, s5), fma(d, x, s6), fma(d, y, s7)
        store(sums, _totals(s0, s1, s2, s3, s4, s5, s6, s7))
        for row in range(4):
            store(scores + row * _ROW + j, load(sums + 2 * row, zeros(2)))


@outline
def _softmax(scores: Any, count: int, since: int, visible: int, state: Any, value_dim: int, spare: Any) -> None:
    """Turns one row's scores into weights, and brings its state to the new maximum."""
    for j in range(min(since, count)):
        scores[j] = -math.inf
    for j in range(min(max(visible, 0), count), (count + LANES - 1) & -LANES):
        scores[j] = -math.inf
    old = load(state, zeros(16))
    new = old
    for j in range(0, count, LANES):
        score = load(scores + j, old)
        new = where_less(new, score, score, new)
    if not all_equal(old, new):
        new = _largest(new)
        store(state, new)
        store(spare, exp(old - new))
        scale_panel(state + _TOTAL, LANES + value_dim, spare)
    lanes = zeros(16)
    for j in range(0, count, LANES):
        weight = exp(load(scores + j, old) - new)
        store(scores + j, weight)
        lanes += weight
    store(state + _TOTAL, load(state + _TOTAL, old) + lanes)


@inline
def _mix_one(f: Any, out: Any, weights: Any, v: Any, count: int, next_k: Any, i: int, like: Any) -> int:
    """Adds weighted values to one row, from channel `i`. It also asks the cache for the keys that come next."""
    k_seq, v_seq = f.k_seq, f.v_seq
    while i + width(like) <= f.value_dim:
        lanes = like
        for j in range(count):
            _ask_for(next_k + j * k_seq + i, width(like))
            lanes = fma(weights[j], load(v + j * v_seq + i, like), lanes)
        store(out + i, load(out + i, like) + lanes)
        i += width(like)
    return i


@outline
def _mix_four(f: Any, out: Any, weights: Any, v: Any, count: int, next_k: Any) -> None:
    k_seq, v_seq, state = f.k_seq, f.v_seq, f.state
    for i in range(0, f.value_dim, LANES):
        a = b = c = d = zeros(16)
        for j in range(count):
            prefetch(next_k + j * k_seq + i)
            x = load(v + j * v_seq + i, a)
            a, b = fma(weights[j], x, a), fma(weights[_ROW + j], x, b)
            c, d = fma(weights[2 * _ROW + j], x, c), fma(weights[3 * _ROW + j], x, d)
        for row, lanes in enumerate((a, b, c, d)):
            store(out + row * state + i, load(out + row * state + i, a) + lanes)


@outline
def _begin(f: Any, state: Any, entry: int, kv_head: int) -> None:
    fill(state, f.rows * f.state, 0.0)
    for row in range(f.queries * f.group):
        own = state + row * f.state
        fill(own, LANES, LOWEST)
        at = entry * f.q_batch + row // f.group * f.q_seq + (kv_head * f.group + row % f.group) * f.q_head
        read_rows(own + _OUT + f.value_dim, 0, f.kind, f.q, at, 0, f.q_dim, 1, f.dim, f.scale)


@outline
def _finish(f: Any, unit: int) -> None:
    """Merges the splits of one head of k and v, in order, and writes its rows."""
    entry, apart = unit // f.kv_heads, f.batch * f.kv_heads * f.rows * f.state
    for row in range(f.queries * f.group):
        own = aligned(f.space) + (unit * f.rows + row) * f.state
        for split in range(1, f.splits):
            other = own + split * apart
            ours, theirs = load(own, zeros(16)), load(other, zeros(16))
            top = where_less(ours, theirs, theirs, ours)
            ours, theirs = exp(ours - top), exp(theirs - top)
            store(own, top)
            for i in range(_TOTAL, _OUT + f.value_dim, LANES):
                store(own + i, fma(load(own + i, top), ours, load(other + i, top) * theirs))
        summed = total(load(own + _TOTAL, zeros(16)))
        for i in range(_OUT, _OUT + f.value_dim if summed != 0 else 0, LANES):
            store(own + i, load(own + i, zeros(16)) / summed)
        token, head = row // f.group, unit % f.kv_heads * f.group + row % f.group
        write_row(f.kind, f.out, ((entry * f.queries + token) * f.heads + head) * f.value_dim, own + _OUT, f.value_dim)
        pointer(f.lse, "fp32")[(entry * f.heads + head) * f.queries + token] = own[0] + math.log(1.0 * summed)


@outline
def _block(f: Any, scores: Any, state: Any, k: Any, v: Any, count: int, since: int, reach: int, next_k: Any) -> None:
    """One block of keys for the rows of one head. Token t sees the keys from t + since, before t + reach."""
    at_once, spare = 4 if f.rows > 2 else 1, scores + 4 * _ROW
    for first in range(0, f.rows, at_once):
        own = state + first * f.state
        if at_once == 1:
            _score_one(f, scores, own + _OUT + f.value_dim, k, count, v)
        else:
            _score_four(f, scores, own + _OUT + f.value_dim, k, count, v)
        for row in range(min(at_once, f.queries * f.group - first)):
            token = (first + row) // f.group
            _softmax(scores + row * _ROW, count, token + since, token + reach, own + row * f.state, f.value_dim, spare)
        if at_once == 1:
            done = _mix_one(f, own + _OUT, scores, v, count, next_k, 0, zeros(64))
            _mix_one(f, own + _OUT, scores, v, count, next_k, done, zeros(16))
        else:
            _mix_four(f, own + _OUT, scores, v, count, next_k)


@cache
def task(dtype: str) -> Task:
    def work(f: Any) -> None:
        scores, chunks = pointer(scratch(_SCORE_BYTES), "fp32"), -(-f.kv_heads // f.together)
        items, size = f.batch * chunks * f.splits, f.rows * f.state
        since, reach = band(f, f.queries, f.keys)
        while True:
            item = next_item(f)
            if item >= items:
                break
            split, entry, first = item % f.splits, item // f.splits // chunks, item // f.splits % chunks * f.together
            heads, mask = min(f.together, f.kv_heads - first), mask_of(f, entry, 0)
            low, high = next_run(mask, max(since, 0), f.keys, 0)[0], f.keys
            while high > low and not is_real(mask, high - 1):  # so that the splits share what is left
                high -= 1
            start, end = low + (high - low) * split // f.splits, low + (high - low) * (split + 1) // f.splits
            state = aligned(f.space) + ((split * f.batch + entry) * f.kv_heads + first) * size
            for h in range(heads):
                _begin(f, state + h * size, entry, first + h)
            while True:
                start, count = next_run(mask, start, end, f.block)
                if count <= 0:
                    break
                k = pointer(f.k, dtype) + entry * f.k_batch + start * f.k_seq + first * f.k_head
                v = pointer(f.v, dtype) + entry * f.v_batch + start * f.v_seq + first * f.v_head
                for h in range(heads):
                    next_k = k + ((h + 1) * f.k_head if h + 1 < heads else f.block * f.k_seq)
                    own_k, own_v = k + h * f.k_head, v + h * f.v_head
                    _block(f, scores, state + h * size, own_k, own_v, count, since - start, reach - start, next_k)
                start += count
            if f.splits == 1:
                for h in range(heads):
                    _finish(f, entry * f.kv_heads + first + h)
            elif tally(f, 0) == items - 1:
                for unit in range(f.batch * f.kv_heads):
                    _finish(f, unit)

    return _FRAME.compile(work)
