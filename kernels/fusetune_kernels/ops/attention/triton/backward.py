"""The backward pass in Triton, as two kernels. Each gradient is summed by one program, so there are no atomics.

The first holds a tile of queries and gives dq. It also leaves `delta`, each row's out · dout - dlse, for the second,
which holds a tile of keys and gives dk and dv.

Each may be given descriptors for what its loop reads: k and v, as in the forward pass, or q and dout.
"""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import dot
from fusetune_kernels.ops.attention.triton.masks import (
    any_of,
    clear_steps,
    hide_unseen,
    in_band,
    narrowed_range,
    real_among,
)
from fusetune_kernels.ops.attention.triton.tiles import (
    LOG2_E,
    UNSPECIALISED,
    address,
    before,
    chunked_products,
    fetch,
    find_packed,
    hide,
    key_range,
    place,
    read,
    rows_from,
    write,
)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_dq(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_ends: tl.tensor, k_ends: tl.tensor, key_mask: tl.tensor,
    lse: tl.tensor, dout: tl.tensor, delta: tl.tensor, out: tl.tensor, dlse: tl.tensor, dq: tl.tensor,
    k_blocks: tl.tensor_descriptor, v_blocks: tl.tensor_descriptor,
    scale: tl.tensor, queries: tl.tensor, keys: tl.tensor, kv_heads: tl.tensor,
    sequences: tl.tensor, tiles: tl.tensor, window: tl.tensor,
    q_batch: tl.tensor, q_seq: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    k_batch: tl.tensor, k_seq: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v_batch: tl.tensor, v_seq: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    dout_batch: tl.tensor, dout_seq: tl.tensor, dout_head: tl.tensor, dout_dim: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, UNIT: tl.constexpr, MATH: tl.constexpr, CAUSAL: tl.constexpr,
    PEEL: tl.constexpr, WINDOWED: tl.constexpr, INTERLEAVE: tl.constexpr, SPECIALISE: tl.constexpr,
) -> None:  # fmt: skip
    CHUNKS: tl.constexpr = (DIM + BLOCK - 1) // BLOCK
    chunk, program = tl.program_id(0) % CHUNKS, tl.program_id(0) // CHUNKS
    rank, unit = place(program, CHUNKS, tiles, INTERLEAVE)
    tile = tiles - 1 - rank
    entry, kv_head = (unit // kv_heads).to(tl.int64), unit % kv_heads
    q_first, q_count, k_first, k_count = tile * 0, queries, tile * 0, keys
    if q_ends is not None:
        tile, q_first, q_count, k_first, k_count = find_packed(
            tile, q_ends, queries, k_ends, keys, sequences, GROUP, TILE
        )
        if (q_count <= 0) | (tile * TILE >= q_count * GROUP):
            return

    row = tile * TILE + tl.arange(0, TILE)
    token, head, live = row // GROUP, kv_head * GROUP + row % GROUP, row < q_count * GROUP
    q_rows = address(q, entry, q_first + token, head, q_batch, q_seq, q_head, UNIT)
    dout_rows = address(dout, entry, q_first + token, head, dout_batch, dout_seq, dout_head, UNIT)
    k = address(k, entry, k_first, kv_head, k_batch, k_seq, k_head, UNIT)
    v = address(v, entry, k_first, kv_head, v_batch, v_seq, v_head, UNIT)
    out_row = (entry * queries + q_first + token) * kv_heads * GROUP + head
    at = (entry * kv_heads * GROUP + head) * queries + q_first + token

    deltas = tl.zeros((TILE,), tl.float32)
    for first in range(0, VALUE_DIM, VALUE_BLOCK):
        given = read(dout_rows, live, first, dout_dim, VALUE_DIM, VALUE_BLOCK).to(tl.float32)
        result = read(out + out_row * VALUE_DIM, live, first, 1, VALUE_DIM, VALUE_BLOCK).to(tl.float32)
        deltas += tl.sum(given * result, 1)
    if dlse is not None:
        deltas -= tl.load(dlse + at, live, other=0.0)
    logs = tl.load(lse + at, live, other=float("inf"))
    deltas = tl.where(logs == float("-inf"), 0.0, deltas)
    if chunk == 0:
        tl.store(delta + at, deltas, live)

    held = read(q_rows, live, 0, q_dim, DIM, BLOCK)
    held_dout = read(dout_rows, live, 0, dout_dim, VALUE_DIM, VALUE_BLOCK)
    PADDED: tl.constexpr = key_mask is not None
    GAPS: tl.constexpr = PADDED or q_ends is not None
    NARROWED: tl.constexpr = WINDOWED or PADDED
    if NARROWED:
        if PADDED:
            key_mask += entry.to(tl.int64) * keys + k_first
        low, opened, clear, seen = narrowed_range(
            tile, q_count, k_count, key_mask, window, GROUP, TILE, CAUSAL, WINDOWED
        )
    else:
        clear, seen = key_range(tile, q_count, k_count, GROUP, TILE, CAUSAL)
    scale, logs, sums = tl.cast(scale, tl.float32), logs * LOG2_E, tl.zeros((TILE, BLOCK), tl.float32)
    if NARROWED and PEEL:
        inner, edge = clear_steps(low, seen, opened, clear, STEP)
    elif NARROWED:
        inner, edge = low, low
    else:
        inner, edge = 0, tl.maximum(clear, 0) // STEP * STEP if PEEL else 0
    SPECIALISED: tl.constexpr = SPECIALISE and k_blocks is not None
    for MASKED in tl.static_range(0 if PEEL else 1, 2):
        begin, end = edge if MASKED else inner, seen if MASKED else edge
        if MASKED and WINDOWED and PEEL:
            begin -= inner - low  # the steps before the clear ones come first
        for step in tl.range(begin, end, STEP, num_stages=1 if PEEL and MASKED else None, warp_specialize=SPECIALISED):
            start = tl.where(step < edge, step - edge + inner, step) if MASKED and WINDOWED and PEEL else step
            real = before((seen if NARROWED else k_count) - start, STEP, MASKED)
            if MASKED and NARROWED:
                real = real_among(key_mask, start, real)
            if not (MASKED and PADDED) or any_of(real):
                k_rows, v_rows = rows_from(k, start, k_seq, UNIT, STEP), rows_from(v, start, v_seq, UNIT, STEP)
                if k_blocks is not None and not (MASKED and GAPS):
                    k_block = fetch(k_blocks, entry, kv_head, k_first + start)
                else:
                    k_block = read(k_rows, real, chunk * BLOCK, k_dim, DIM, BLOCK)
                if DIM <= BLOCK:
                    scores = dot(held, tl.trans(k_block), None, MATH)
                else:
                    scores = chunked_products(q_rows, live, q_dim, k_rows, real, k_dim, DIM, BLOCK, MATH)
                if v_blocks is not None and not (MASKED and GAPS):
                    pulls = dot(held_dout, tl.trans(fetch(v_blocks, entry, kv_head, k_first + start)), None, MATH)
                elif VALUE_DIM <= VALUE_BLOCK:
                    v_block = read(v_rows, real, 0, v_dim, VALUE_DIM, VALUE_BLOCK)
                    pulls = dot(held_dout, tl.trans(v_block), None, MATH)
                else:
                    pulls = chunked_products(
                        dout_rows, live, dout_dim, v_rows, real, v_dim, VALUE_DIM, VALUE_BLOCK, MATH
                    )
                exponents = scores * (scale * LOG2_E) - logs[:, None]
                if MASKED and NARROWED:
                    if PEEL or (start < opened) | (start + STEP > clear):
                        ahead = token + (k_count - q_count - start)
                        exponents = hide_unseen(exponents, ahead, real, window, CAUSAL, WINDOWED)
                elif MASKED and (PEEL or start + STEP > clear):
                    exponents = hide(exponents, clear - start, tile, GROUP, CAUSAL)
                slopes = tl.exp2(exponents) * (pulls - deltas[:, None])
                sums = dot(slopes.to(k_block.dtype), k_block, sums, MATH)
    write(dq, out_row, live, chunk * BLOCK, sums * scale, DIM)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_dk_dv(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_ends: tl.tensor, k_ends: tl.tensor, key_mask: tl.tensor,
    lse: tl.tensor, dout: tl.tensor, delta: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    q_blocks: tl.tensor_descriptor, dout_blocks: tl.tensor_descriptor,
    scale: tl.tensor, batch: tl.tensor, queries: tl.tensor, keys: tl.tensor, kv_heads: tl.tensor,
    sequences: tl.tensor, tiles: tl.tensor, window: tl.tensor,
    q_batch: tl.tensor, q_seq: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    k_batch: tl.tensor, k_seq: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v_batch: tl.tensor, v_seq: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    dout_batch: tl.tensor, dout_seq: tl.tensor, dout_head: tl.tensor, dout_dim: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, UNIT: tl.constexpr, MATH: tl.constexpr, CAUSAL: tl.constexpr,
    PEEL: tl.constexpr, WINDOWED: tl.constexpr, INTERLEAVE: tl.constexpr, SPECIALISE: tl.constexpr,
    CHUNKS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """SPLITS programs share a group's heads. With several, `dk` and `dv` are fp32 and have a leading axis for them."""
    chunk, program = tl.program_id(0) % CHUNKS, tl.program_id(0) // CHUNKS
    split, program = program % SPLITS, program // SPLITS
    tile, unit = place(program, CHUNKS * SPLITS, tiles, INTERLEAVE)  # under a causal mask the first tile is longest
    entry, kv_head = (unit // kv_heads).to(tl.int64), unit % kv_heads
    q_first, q_count, k_first, k_count = tile * 0, queries, tile * 0, keys
    if q_ends is not None:
        tile, k_first, k_count, q_first, q_count = find_packed(tile, k_ends, keys, q_ends, queries, sequences, 1, TILE)
        if (k_count <= 0) | (tile * TILE >= k_count):
            return

    key = tile * TILE + tl.arange(0, TILE)
    live = key < k_count
    PADDED: tl.constexpr = key_mask is not None
    if PADDED:
        key_mask += entry * keys + k_first
    kept = real_among(key_mask, tile * TILE, live)
    k_rows = address(k, entry, k_first + key, kv_head, k_batch, k_seq, k_head, UNIT)
    v_rows = address(v, entry, k_first + key, kv_head, v_batch, v_seq, v_head, UNIT)
    held = read(k_rows, kept, 0, k_dim, DIM, BLOCK)
    held_v = read(v_rows, kept, 0, v_dim, VALUE_DIM, VALUE_BLOCK)
    earliest = tile * TILE - k_count + q_count  # the query whose position is the tile's first key
    BANDED: tl.constexpr = CAUSAL or WINDOWED
    soonest = earliest if CAUSAL else earliest - window + 1  # the first query that sees that key
    low, scale = tl.maximum(soonest, 0) if BANDED else 0, tl.cast(scale, tl.float32)
    high = tl.maximum(tl.minimum(earliest + TILE - 1 + window, q_count), low) if WINDOWED else q_count
    if PADDED:
        high = tl.where(any_of(kept), high, low)
    MEMBERS: tl.constexpr = GROUP // SPLITS
    first_head = kv_head * GROUP + split * MEMBERS
    q = address(q, entry, q_first, first_head, q_batch, q_seq, q_head, UNIT)
    dout = address(dout, entry, q_first, first_head, dout_batch, dout_seq, dout_head, UNIT)
    first_at = (entry * kv_heads * GROUP + first_head) * queries + q_first
    k_sums, v_sums = tl.zeros((TILE, BLOCK), tl.float32), tl.zeros((TILE, VALUE_BLOCK), tl.float32)
    # A turn is one step of queries of one head. Scores are transposed here, a key to a row.
    # The turns before `edge` need a mask, and so do those from `tail`, where the window leaves the tile behind.
    turns = (high - low + STEP - 1) // STEP * MEMBERS
    edge = tl.minimum(tl.maximum(soonest + TILE + STEP - 2 - low, 0) // STEP * MEMBERS, turns) if BANDED else 0
    tail = turns
    if WINDOWED:
        tail = tl.minimum(tl.maximum(tl.maximum(earliest + window - low, 0) // STEP * MEMBERS, edge), turns)
    SPECIALISED: tl.constexpr = SPECIALISE and q_blocks is not None
    for MASKED in tl.static_range(1 if BANDED and not PEEL else 0, 2 if BANDED else 1):
        end = (edge + turns - tail if WINDOWED else edge) if MASKED and PEEL else turns if MASKED else tail
        for count in tl.range(0 if MASKED else edge, end, warp_specialize=SPECIALISED):
            turn = tl.where(count < edge, count, count - edge + tail) if MASKED and WINDOWED and PEEL else count
            start, member = low + turn // MEMBERS * STEP, tl.cast(turn % MEMBERS, tl.int64)
            real, at = tl.arange(0, STEP) < q_count - start, first_at + member * queries + start + tl.arange(0, STEP)
            if PADDED:  # a query that sees no key may be padding that holds anything
                real &= tl.load(lse + at, real, other=0.0) != float("-inf")
            q_rows = rows_from(q + member * q_head * UNIT, start, q_seq, UNIT, STEP)
            dout_rows = rows_from(dout + member * dout_head * UNIT, start, dout_seq, UNIT, STEP)
            if q_blocks is not None:
                q_block = fetch(q_blocks, entry, first_head + member, start)
                dout_block = fetch(dout_blocks, entry, first_head + member, start)
            else:
                q_block = read(q_rows, real, 0 if DIM <= BLOCK else chunk * BLOCK, q_dim, DIM, BLOCK)
                first = 0 if VALUE_DIM <= VALUE_BLOCK else chunk * VALUE_BLOCK
                dout_block = read(dout_rows, real, first, dout_dim, VALUE_DIM, VALUE_BLOCK)
            if DIM <= BLOCK:
                scores = dot(held, tl.trans(q_block), None, MATH)
            else:
                scores = chunked_products(k_rows, kept, k_dim, q_rows, real, q_dim, DIM, BLOCK, MATH)
            # A query past the end reads as zeros. Its weight is then 1, but all that the weight multiplies is 0.
            exponents = scores * (scale * LOG2_E) - (tl.load(lse + at, real, other=0.0) * LOG2_E)[None, :]
            if MASKED and WINDOWED:
                if PEEL or (turn < edge) | (turn >= tail):
                    distance = tl.arange(0, STEP)[None, :] - (tl.arange(0, TILE) + (earliest - start))[:, None]
                    exponents = tl.where(in_band(distance, window, CAUSAL, WINDOWED), exponents, float("-inf"))
            elif MASKED and (PEEL or turn < edge):
                visible = tl.arange(0, STEP)[None, :] >= (tl.arange(0, TILE) + (earliest - start))[:, None]
                exponents = tl.where(visible, exponents, float("-inf"))
            weights = tl.exp2(exponents)
            v_sums = dot(weights.to(dout_block.dtype), dout_block, v_sums, MATH)
            if VALUE_DIM <= VALUE_BLOCK:
                pulls = dot(held_v, tl.trans(dout_block), None, MATH)
            else:
                pulls = chunked_products(v_rows, kept, v_dim, dout_rows, real, dout_dim, VALUE_DIM, VALUE_BLOCK, MATH)
            slopes = weights * (pulls - tl.load(delta + at, real, other=0.0)[None, :])
            k_sums = dot(slopes.to(q_block.dtype), q_block, k_sums, MATH)
    if PADDED:
        k_sums, v_sums = tl.where(kept[:, None], k_sums, 0.0), tl.where(kept[:, None], v_sums, 0.0)
    row = ((split.to(tl.int64) * batch + entry) * keys + k_first + key) * kv_heads + kv_head
    write(dk, row, live, chunk * BLOCK, k_sums * scale, DIM)
    write(dv, row, live, chunk * VALUE_BLOCK, v_sums, VALUE_DIM)
