"""Which keys each row sees, for the CPU kernels.

The tiled kernels copy only real keys into their blocks, so padding costs nothing, whatever its pattern. Keys are then
counted in that order, and each row sees one range of them. A `mask` is the address of a sequence's mask, or 0.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types

from fusetune_kernels.backends.numba.pointers import I64, emit, native, pointer
from fusetune_kernels.backends.numba.simd import load, store, where_less, zeros
from fusetune_kernels.backends.numba.threads import inline, outline
from fusetune_kernels.ops.attention.numba.tiles import LANES, read_rows


@native
def _byte(_: Any, base: Any, at: Any) -> Any:
    def body(b: Any, address: Any, index: Any) -> Any:
        return b.zext(b.load(b.gep(b.inttoptr(address, ir.IntType(8).as_pointer()), [index])), I64)

    return emit(types.int64(types.int64, types.int64), body)


@inline
def mask_of(f: Any, entry: int, first_key: int) -> int:
    return f.key_mask + entry * f.keys + first_key if f.key_mask else 0


@inline
def is_real(mask: int, key: int) -> bool:
    return mask == 0 or _byte(mask, key) != 0


@inline
def count_real(mask: int, start: int, end: int) -> int:
    if mask == 0:
        return end - start
    count = 0
    for key in range(start, end):
        count += _byte(mask, key) != 0
    return count


@inline
def next_run(mask: int, key: int, end: int, most: int) -> tuple[int, int]:
    """The first real key from `key`, and how many adjacent ones start there, up to `most`. None is from `end` on."""
    if mask == 0:
        return key, min(most, end - key)
    while key < end and _byte(mask, key) == 0:
        key += 1
    count, most = 0, min(most, end - key)
    while count < most and _byte(mask, key + count) != 0:
        count += 1
    return key, count


@inline
def band(f: Any, queries: int, keys: int) -> tuple[int, int]:
    """`since` and `reach`: query t may see the keys from t + since, and before t + reach."""
    shift = keys - queries
    since = shift + 1 - f.window if f.window else -queries
    return since, shift + 1 if f.causal else shift + f.window if f.window else keys


@outline
def locate(f: Any, sequence: int) -> tuple[int, int, int, int, int]:
    """Its batch entry, first query, queries, first key and keys.

    Packed tensors have one more sequence than `cu_seqlens` lists. It is their padding, and sees nothing.
    """
    if not f.q_ends:
        return sequence, 0, f.queries, 0, f.keys
    q_ends, k_ends = pointer(f.q_ends, "i64") + sequence, pointer(f.k_ends, "i64") + sequence
    if sequence == f.sequences:
        return 0, q_ends[0], f.queries - q_ends[0], k_ends[0], f.keys - k_ends[0]
    return 0, q_ends[0], q_ends[1] - q_ends[0], k_ends[0], k_ends[1] - k_ends[0]


@outline
def bound_rows(f: Any, starts: Any, ends: Any, sequence: int, first: int, rows: int) -> tuple[int, int]:
    """Returns the first key that a tile's rows may see, and `reach`. Fills `starts` and `ends`, which both rise.

    Of the real keys from that one on, row i sees those from starts[i] and before ends[i] + reach. So the floats stay
    small and exact. Spare lanes repeat the last row.
    """
    entry, _, queries, k_first, keys = locate(f, sequence)
    (since, reach), mask = band(f, queries, keys), mask_of(f, entry, k_first)
    if f.q_ends and sequence == f.sequences:
        keys = 0
    token, member = first // f.group, first % f.group
    key = low = min(max(token + since, 0), keys)
    high = min(max(token + reach, 0), keys)
    seen, started, ended = count_real(mask, low, high), 0, 0
    for i in range((rows + LANES - 1) & -LANES):
        starts[i], ends[i] = started, ended
        member += 1
        if member == f.group and i + 1 < rows:
            token, member = token + 1, 0
            if low < min(token + since, keys):
                started, low = started + is_real(mask, low), low + 1
            if high < min(token + reach, keys):
                ended, high = ended + is_real(mask, high), high + 1
    return key, seen


@inline
def panel_keys(starts: Any, ends: Any, lanes: int, start: int, reach: int, staged: int) -> tuple[int, int]:
    """The range that these lanes see of the keys staged from `start`. It begins on a multiple of 4: see `paired`."""
    return max(int(starts[0]) - start, 0) & -4, min(staged, int(ends[lanes - 1]) + reach - start)


@outline
def hide(scores: Any, row: int, count: int, starts: Any, ends: Any, start: int, reach: int) -> None:
    """Sets to -inf each score that its lane does not see, of `count` keys from `start`."""
    clear = int(ends[0]) + reach - start
    if clear < count:
        limits = load(ends, zeros(16)) + (reach - start)
        for j in range(max(clear, 0), count):
            store(scores + j * row, where_less(j, limits, load(scores + j * row, limits), -math.inf))
    for j in range(min(int(starts[LANES - 1]) - start, count)):
        limits = load(starts, zeros(16))
        store(scores + j * row, where_less(start + j, limits, -math.inf, load(scores + j * row, limits)))


@outline
def stage_keys(f: Any, keys: Any, values: Any, entry: int, kv_head: int, key: int, count: int, which: Any) -> int:
    """Widens the next `count` real keys and values of a batch entry, from `key`. Returns the key after them.

    `which` says whether the keys are wanted, and whether the values are.
    """
    mask, done = mask_of(f, entry, 0), 0
    while done < count and key < f.keys:
        key, run = next_run(mask, key, f.keys, count - done)
        at = entry * f.k_batch + key * f.k_seq + kv_head * f.k_head
        read_rows(keys + done * f.dim_row, f.dim_row, f.kind, f.k, at, f.k_seq, f.k_dim, run * which[0], f.dim, 1.0)
        at = entry * f.v_batch + key * f.v_seq + kv_head * f.v_head
        to = values + done * f.value_row
        read_rows(to, f.value_row, f.kind, f.v, at, f.v_seq, f.v_dim, run * which[1], f.value_dim, 1.0)
        key, done = key + run, done + run
    return key
