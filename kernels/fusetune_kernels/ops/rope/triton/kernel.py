"""RoPE in Triton. A program computes the cosines and sines of a few tokens once, then walks over their heads.

If k is given, the program goes on to the same heads of k.
"""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import multiple


@triton.jit
def _round(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return value.to(dtype).to(tl.float32)


@triton.jit
def _load_pairs(
    rows: tl.tensor, mask: tl.tensor, step: tl.tensor, ROT: tl.constexpr, SPAN: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second channel of every pair, for a (tokens, heads, 1) block of row pointers."""
    if SPAN == 1:  # neighbours are read together, so that the loads stay wide
        channel = tl.arange(0, 2 * PAIRS)[None, None, :].to(tl.int64)
        both = tl.load(rows + channel * step, mask & (channel < ROT), other=0.0)
        low, high = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], PAIRS, 2)))
    else:
        pair = tl.arange(0, PAIRS)[None, None, :]
        channel = (pair if 2 * SPAN == ROT else pair + pair // SPAN * SPAN).to(tl.int64)
        low = tl.load(rows + channel * step, mask & (pair < ROT // 2), other=0.0)
        high = tl.load(rows + (channel + SPAN) * step, mask & (pair < ROT // 2), other=0.0)
    return low, high


@triton.jit
def _trigonometry(
    rows: tl.tensor, mask: tl.tensor, step: tl.tensor,
    dtype: tl.constexpr, ROT: tl.constexpr, SPAN: tl.constexpr, PAIRS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The rounded cosines and sines of both channels of every pair, for a (tokens, 1, 1) block of rows of angles.

    All the angles are one load. Triton shares that out among the threads if it has an element for each; a smaller one
    it repeats in every thread that needs the result, and the cosines then cost more than the memory traffic.
    """
    pair, side = tl.arange(0, PAIRS)[None, :, None], tl.arange(0, 2)[None, None, :]
    channel = (pair if 2 * SPAN == ROT else pair + pair // SPAN * SPAN) + side * SPAN
    angles = tl.load(rows + channel.to(tl.int64) * step, mask & (pair < ROT // 2), other=0.0)
    c_low, c_high = tl.split(tl.cos(angles).to(dtype))
    s_low, s_high = tl.split(tl.sin(angles).to(dtype))
    return c_low[:, None, :], c_high[:, None, :], s_low[:, None, :], s_high[:, None, :]


@triton.jit
def _store_pairs(
    rows: tl.tensor,
    mask: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ROT: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    if SPAN == 1:
        channel = tl.arange(0, 2 * PAIRS)[None, None, :]
        both = tl.reshape(tl.join(low, high), (low.shape[0], low.shape[1], 2 * PAIRS))
        tl.store(rows + channel, both, mask & (channel < ROT))
    else:
        pair = tl.arange(0, PAIRS)[None, None, :]
        channel = pair if 2 * SPAN == ROT else pair + pair // SPAN * SPAN
        tl.store(rows + channel, low, mask & (pair < ROT // 2))
        tl.store(rows + channel + SPAN, high, mask & (pair < ROT // 2))


@triton.jit
def _rotate_heads(
    x_rows: tl.tensor, out_rows: tl.tensor, live: tl.tensor, inside: tl.tensor, turns: tl.tensor,
    first: tl.tensor, heads: tl.tensor, x_head: tl.tensor, x_dim: tl.tensor, out_head: tl.tensor,
    DIM: tl.constexpr, ROT: tl.constexpr, SPAN: tl.constexpr, BACKWARD: tl.constexpr,
    HEADS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """STEPS tiles of heads from `first` on. Tokens that are not `inside` a packed sequence pass through."""
    dtype: tl.constexpr = x_rows.dtype.element_ty
    c_low, c_high, s_low, s_high = turns
    for step in tl.range(0, STEPS, num_stages=STAGES):
        head = first + step * HEADS + tl.arange(0, HEADS)[None, :, None]
        mask = live & (head < heads)
        source, target = x_rows + head.to(tl.int64) * x_head, out_rows + head.to(tl.int64) * out_head
        low, high = _load_pairs(source, mask, x_dim, ROT, SPAN, PAIRS)
        a, b = low.to(tl.float32), high.to(tl.float32)
        if BACKWARD:
            new_low = (_round(a * c_low, dtype) + _round(b * s_high, dtype)).to(dtype)
            new_high = (_round(b * c_high, dtype) - _round(a * s_low, dtype)).to(dtype)
        else:
            new_low = (_round(a * c_low, dtype) - _round(b * s_low, dtype)).to(dtype)
            new_high = (_round(b * c_high, dtype) + _round(a * s_high, dtype)).to(dtype)
        if inside is not None:
            new_low, new_high = tl.where(inside, new_low, low), tl.where(inside, new_high, high)
        _store_pairs(target, mask, new_low, new_high, ROT, SPAN, PAIRS)
        for start in tl.static_range(ROT, DIM, REST):
            channel = start + tl.arange(0, REST)[None, None, :]
            rest = mask & (channel < DIM)
            tl.store(target + channel, tl.load(source + channel.to(tl.int64) * x_dim, rest), rest)


# Integers are annotated `tl.tensor`: Triton reads `int` as 32 bits, and then does not specialise a stride of 1.
@triton.jit(do_not_specialize=["tokens", "batch", "positions", "sequences"])
def _rope(
    x: tl.tensor, out: tl.tensor, table: tl.tensor, sin: tl.tensor, ends: tl.tensor, offsets: tl.tensor,
    k: tl.tensor, k_out: tl.tensor,
    tokens: tl.tensor, batch: tl.tensor, heads: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    x_seq: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor, x_dim: tl.tensor,
    out_seq: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor,
    table_seq: tl.tensor, table_batch: tl.tensor, table_dim: tl.tensor,
    sin_seq: tl.tensor, sin_batch: tl.tensor, sin_dim: tl.tensor,
    DIM: tl.constexpr, ROT: tl.constexpr, SPAN: tl.constexpr, BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
    PAIRS: tl.constexpr, REST: tl.constexpr,
    X_UNIT: tl.constexpr, ALONG: tl.constexpr, ACROSS: tl.constexpr, OUT_UNIT: tl.constexpr, TABLE_UNIT: tl.constexpr,
    k_heads: tl.tensor, k_seq: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_dim: tl.tensor,
    k_out_seq: tl.tensor, k_out_batch: tl.tensor,
    K_STEPS: tl.constexpr, K_UNIT: tl.constexpr, K_ALONG: tl.constexpr, K_ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    x_seq, x_batch, x_head = multiple(x_seq, X_UNIT), multiple(x_batch, X_UNIT), multiple(x_head, ALONG)
    heads, x_dim = multiple(heads, ACROSS), multiple(x_dim, ACROSS)
    out_seq, out_batch = multiple(out_seq, OUT_UNIT), multiple(out_batch, OUT_UNIT)
    out_head = multiple(out_head, OUT_UNIT)
    table_seq, table_batch = multiple(table_seq, TABLE_UNIT), multiple(table_batch, TABLE_UNIT)
    sin_seq, sin_batch = multiple(sin_seq, TABLE_UNIT), multiple(sin_batch, TABLE_UNIT)
    dtype: tl.constexpr = x.dtype.element_ty
    groups = ((heads if k is None else tl.maximum(heads, k_heads)) + HEADS * STEPS - 1) // (HEADS * STEPS)
    program = tl.program_id(0)
    token = (program // groups).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    live = token < tokens
    seq, entry = token // batch, token % batch

    position, sequence, inside = seq, entry, None
    if ends is not None:  # bisect for the last sequence that starts at or before the token
        last = sequence + sequences
        left = sequences
        while left > 1:
            middle = (sequence + last) // 2
            before = tl.load(ends + middle) <= token
            sequence, last = tl.where(before, middle, sequence), tl.where(before, last, middle)
            left = (left + 1) // 2
        position = token - tl.load(ends + sequence)
        inside = (position >= 0) & (token < tl.load(ends + sequences))
    if offsets is not None:
        position += tl.load(offsets + sequence, live, other=0)
    position = tl.minimum(tl.maximum(position, 0), positions - 1)  # bad values must not read out of bounds

    table += position * table_seq + entry * table_batch
    if sin is None:
        c_low, c_high, s_low, s_high = _trigonometry(table, live, table_dim, dtype, ROT, SPAN, PAIRS)
    else:
        c_low, c_high = _load_pairs(table, live, table_dim, ROT, SPAN, PAIRS)
        s_low, s_high = _load_pairs(sin + position * sin_seq + entry * sin_batch, live, sin_dim, ROT, SPAN, PAIRS)
    c_low, c_high = _round(c_low.to(tl.float32), dtype), _round(c_high.to(tl.float32), dtype)
    s_low, s_high = _round(s_low.to(tl.float32), dtype), _round(s_high.to(tl.float32), dtype)

    first, turns = program % groups * STEPS * HEADS, (c_low, c_high, s_low, s_high)
    _rotate_heads(
        x + seq * x_seq + entry * x_batch, out + seq * out_seq + entry * out_batch, live, inside, turns,
        first, heads, x_head, x_dim, out_head, DIM, ROT, SPAN, BACKWARD, HEADS, STEPS, STAGES, PAIRS, REST,
    )  # fmt: skip
    if k is not None:
        _rotate_heads(
            k + seq * multiple(k_seq, K_UNIT) + entry * multiple(k_batch, K_UNIT),
            k_out + seq * multiple(k_out_seq, OUT_UNIT) + entry * multiple(k_out_batch, OUT_UNIT), live, inside, turns,
            first, multiple(k_heads, K_ACROSS), multiple(k_head, K_ALONG), multiple(k_dim, K_ACROSS), out_head,
            DIM, ROT, SPAN, BACKWARD, HEADS, K_STEPS, STAGES, PAIRS, REST,
        )  # fmt: skip
