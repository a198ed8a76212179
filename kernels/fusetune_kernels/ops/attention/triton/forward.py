"""The forward pass in Triton: an online softmax over steps of keys, with a mask only where one is needed.

A row is a token and one head of its group, so grouped heads read k and v together, in decoding too. A program has
one tile of rows, one chunk of the output's channels, and one split of the keys.

With PEEL the steps that need a mask get a second loop, which is not pipelined: ptxas would serialise Hopper's
products. Without it one loop branches around the mask, which suits Hopper but costs Ampere a change of layout.

A window or a key mask narrows a tile's range of keys. If the mask leaves holes in that range, every step goes to the
second loop, which skips those with no real key.

Descriptors for k and v, when given, replace the pointers in every step but those that may hold padding or another
sequence's keys, which must read as zeros. With SPECIALISE, the loads and the products get warps of their own.
"""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import dot
from fusetune_kernels.ops.attention.triton.masks import any_of, clear_steps, hide_unseen, narrowed_range, real_among
from fusetune_kernels.ops.attention.triton.tiles import (
    LN_2,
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

MOST_SPLITS = tl.constexpr(64)
_LOWEST = tl.constexpr(-3.0e38)  # the running maximum starts here, so that hidden scores never give inf - inf
_LEAST_RATE = tl.constexpr(1e-37)  # stands for a scale of 0, which would turn a hidden score into NaN


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_ends: tl.tensor, k_ends: tl.tensor, key_mask: tl.tensor,
    out: tl.tensor, lse: tl.tensor, k_blocks: tl.tensor_descriptor, v_blocks: tl.tensor_descriptor,
    scale: tl.tensor, batch: tl.tensor, queries: tl.tensor, keys: tl.tensor, kv_heads: tl.tensor,
    sequences: tl.tensor, tiles: tl.tensor, splits: tl.tensor, window: tl.tensor,
    q_batch: tl.tensor, q_seq: tl.tensor, q_head: tl.tensor, q_dim: tl.tensor,
    k_batch: tl.tensor, k_seq: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    v_batch: tl.tensor, v_seq: tl.tensor, v_head: tl.tensor, v_dim: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, UNIT: tl.constexpr, MATH: tl.constexpr, CAUSAL: tl.constexpr,
    PEEL: tl.constexpr, NEGATIVE: tl.constexpr, WINDOWED: tl.constexpr, INTERLEAVE: tl.constexpr,
    SPECIALISE: tl.constexpr,
) -> None:  # fmt: skip
    """With several splits, `out` and `lse` have a leading axis for them, and `out` is fp32."""
    CHUNKS: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    chunk, program = tl.program_id(0) % CHUNKS, tl.program_id(0) // CHUNKS
    split, program = program % splits, program // splits
    rank, unit = place(program, CHUNKS * splits, tiles, INTERLEAVE)
    tile = tiles - 1 - rank  # under a causal mask the last tile is longest
    entry, kv_head = unit // kv_heads, unit % kv_heads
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
    k = address(k, entry, k_first, kv_head, k_batch, k_seq, k_head, UNIT)
    v = address(v, entry, k_first, kv_head, v_batch, v_seq, v_head, UNIT)
    held = read(q_rows, live, 0, q_dim, DIM, BLOCK)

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
    share = ((seen - low if NARROWED else seen) + splits * STEP - 1) // (splits * STEP) * STEP
    rate = tl.maximum(tl.abs(tl.cast(scale, tl.float32)) * LOG2_E, _LEAST_RATE)
    sums = tl.zeros((TILE, VALUE_BLOCK), tl.float32)
    top, total = tl.full((TILE,), _LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
    low = low + split * share if NARROWED else split * share
    high = tl.minimum(low + share, seen)
    if NARROWED and PEEL:
        inner, edge = clear_steps(low, high, opened, clear, STEP)
    else:
        inner, edge = low, tl.maximum(tl.minimum(clear // STEP * STEP, high), low) if PEEL else low
    SPECIALISED: tl.constexpr = SPECIALISE and k_blocks is not None
    for MASKED in tl.static_range(0 if PEEL else 1, 2):
        begin, end = edge if MASKED else inner, high if MASKED else edge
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
                    scores = dot(held, tl.trans(fetch(k_blocks, entry, kv_head, k_first + start)), None, MATH)
                elif DIM <= BLOCK:
                    scores = dot(held, tl.trans(read(k_rows, real, 0, k_dim, DIM, BLOCK)), None, MATH)
                else:
                    scores = chunked_products(q_rows, live, q_dim, k_rows, real, k_dim, DIM, BLOCK, MATH)
                if NEGATIVE:
                    scores = -scores
                if MASKED and NARROWED:
                    if PEEL or (start < opened) | (start + STEP > clear):
                        ahead = token + (k_count - q_count - start)
                        scores = hide_unseen(scores, ahead, real, window, CAUSAL, WINDOWED)
                elif MASKED and (PEEL or start + STEP > clear):
                    scores = hide(scores, clear - start, tile, GROUP, CAUSAL)
                new_top = tl.maximum(top, tl.max(scores, 1) * rate)
                weights, kept = tl.exp2(scores * rate - new_top[:, None]), tl.exp2(top - new_top)
                top, total = new_top, total * kept + tl.sum(weights, 1)
                if v_blocks is not None and not (MASKED and GAPS):
                    values = fetch(v_blocks, entry, kv_head, k_first + start)
                else:
                    values = read(v_rows, real, chunk * VALUE_BLOCK, v_dim, VALUE_DIM, VALUE_BLOCK)
                sums = dot(weights.to(values.dtype), values, sums * kept[:, None], MATH)

    empty, entry = total == 0, split.to(tl.int64) * batch + entry
    total = tl.where(empty, 1.0, total)
    out_row = (entry * queries + q_first + token) * kv_heads * GROUP + head
    write(out, out_row, live, chunk * VALUE_BLOCK, sums * (1.0 / total)[:, None], VALUE_DIM)
    at = lse + (entry * kv_heads * GROUP + head) * queries + q_first + token
    if chunk == 0:
        tl.store(at, tl.where(empty, float("-inf"), (top + tl.log2(total)) * LN_2), live)


@triton.jit(do_not_specialize=["rows", "queries", "heads", "splits"])
def attention_merge(
    parts: tl.tensor, part_lse: tl.tensor, out: tl.tensor, lse: tl.tensor,
    rows: tl.tensor, queries: tl.tensor, heads: tl.tensor, splits: tl.tensor,
    VALUE_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Joins the splits of one row of the output, in a fixed order."""
    row = tl.program_id(0).to(tl.int64)
    at = (row // heads // queries * heads + row % heads) * queries + row // heads % queries
    every = tl.arange(0, MOST_SPLITS).to(tl.int64)
    logs = tl.load(part_lse + every * rows + at, every < splits, other=float("-inf"))
    top = tl.maximum(tl.max(tl.where(logs == logs, logs, _LOWEST), 0), _LOWEST)
    total = tl.sum(tl.exp(logs - top), 0)
    sums = tl.zeros((8, VALUE_BLOCK), tl.float32)
    for start in range(0, splits, 8):
        split = (start + tl.arange(0, 8)).to(tl.int64)
        weights = tl.exp(tl.load(part_lse + split * rows + at, split < splits, other=float("-inf")) - top)
        part = read(parts + (split * rows + row) * VALUE_DIM, split < splits, 0, 1, VALUE_DIM, VALUE_BLOCK)
        sums += part * weights[:, None]
    empty, channel = total == 0, tl.arange(0, VALUE_BLOCK)
    total = tl.where(empty, 1.0, total)
    tl.store(out + row * VALUE_DIM + channel, (tl.sum(sums, 0) / total).to(out.dtype.element_ty), channel < VALUE_DIM)
    tl.store(lse + at, tl.where(empty, float("-inf"), top + tl.log(total)))
