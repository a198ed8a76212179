"""What the Triton kernels share: finding a tile's sequence, and reading, writing and multiplying rows of a head."""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import dot

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)

# Nothing that changes with a length may make Triton compile again. So strides come divided by a constant UNIT, which
# also tells the compiler that rows of 72 or 40 channels are aligned.
STEPS = [f"{name}_{axis}" for name in ("q", "k", "v", "dout") for axis in ("batch", "seq", "head")]
UNSPECIALISED = ["batch", "queries", "keys", "kv_heads", "sequences", "tiles", "splits", "window", *STEPS]


@triton.jit
def place(
    program: tl.tensor, copies: tl.tensor, tiles: tl.tensor, INTERLEAVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many of its head's tiles start before this one, and that head of k and v, counted through the batch.

    Programs start in order, `copies` of them for a tile. INTERLEAVE heads take turns, so that all their long tiles
    start before any short one. The last such run of heads may be shorter.
    """
    rank, unit = program % tiles, program // tiles
    if INTERLEAVE > 1:
        first = unit // INTERLEAVE * INTERLEAVE
        heads, turn = tl.minimum(tl.num_programs(0) // copies // tiles - first, INTERLEAVE), program - first * tiles
        rank, unit = turn // heads, first + turn % heads
    return rank, unit


@triton.jit
def _end(ends: tl.tensor, index: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """An entry of `cu_seqlens`, clamped so that no bad value reaches out of bounds. After its last comes `tokens`."""
    given = tl.load(ends + tl.minimum(index, sequences))
    return tl.where(index > sequences, tokens, tl.minimum(tl.maximum(given, 0), tokens).to(tl.int32))


@triton.jit
def find_packed(
    tile: tl.tensor, ends: tl.tensor, tokens: tl.tensor, other_ends: tl.tensor, other_tokens: tl.tensor,
    sequences: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The tile's place in its sequence, then that sequence's first token and length on the tiled side and the other.

    Sequence s has the tiles from ends[s] * GROUP // TILE + s, so the grid needs no longest length from the device.
    The padding is one more sequence, with nothing on the other side.
    """
    sequence, beyond = tile * 0, sequences + 1
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        before = _end(ends, middle, sequences, tokens) * GROUP // TILE + middle <= tile
        sequence, beyond = tl.where(before, middle, sequence), tl.where(before, beyond, middle)
    first, other_first = _end(ends, sequence, sequences, tokens), _end(other_ends, sequence, sequences, other_tokens)
    length = _end(ends, sequence + 1, sequences, tokens) - first
    other_end = _end(other_ends, tl.minimum(sequence + 1, sequences), sequences, other_tokens)
    tile -= first * GROUP // TILE + sequence
    return tile, first, tl.where(tile < 0, 0, length), other_first, tl.maximum(other_end - other_first, 0)


@triton.jit
def address(
    base: tl.tensor, entry: tl.tensor, token: tl.tensor, head: tl.tensor,
    batch_step: tl.tensor, seq_step: tl.tensor, head_step: tl.tensor, UNIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    outer = entry.to(tl.int64) * batch_step + head.to(tl.int64) * head_step
    return base + (outer + token.to(tl.int64) * seq_step) * UNIT


@triton.jit
def rows_from(base: tl.tensor, start: tl.tensor, step: tl.tensor, UNIT: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """In a loop, only the scalar part changes."""
    return base + tl.cast(start, tl.int64) * step * UNIT + tl.arange(0, ROWS).to(tl.int64) * step * UNIT


@triton.jit
def before(count: tl.tensor, ROWS: tl.constexpr, RAGGED: tl.constexpr) -> tl.tensor:
    """Which rows are among the first `count`. Unless RAGGED all are, and the compiler drops the mask."""
    return tl.arange(0, ROWS) < count if RAGGED else tl.full((ROWS,), True, tl.int1)


@triton.jit
def read(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, step: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """BLOCK channels from `first`, with zeros past DIM and in the rows that are not live."""
    channel = first + tl.arange(0, BLOCK)[None, :]
    mask = live[:, None] if DIM == BLOCK else live[:, None] & (channel < DIM)
    return tl.load(rows[:, None] + channel.to(tl.int64) * step, mask, other=0.0)


@triton.jit
def fetch(blocks: tl.tensor_descriptor, entry: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Whole rows from `token`, through a descriptor of (batch, heads, seq, dim). Past the tensor's ends are zeros."""
    block = blocks.load([entry.to(tl.int32), head.to(tl.int32), token, 0])
    return block.reshape(block.shape[2], block.shape[3])


@triton.jit
def write(
    base: tl.tensor, row: tl.tensor, live: tl.tensor, first: tl.tensor, block: tl.tensor, DIM: tl.constexpr
) -> None:
    """Into the rows of a contiguous result."""
    channel = first + tl.arange(0, block.shape[1])[None, :]
    tl.store(base + row[:, None] * DIM + channel, block.to(base.dtype.element_ty), live[:, None] & (channel < DIM))


@triton.jit
def chunked_products(
    rows: tl.tensor, live: tl.tensor, step: tl.tensor, others: tl.tensor, other_live: tl.tensor, other_step: tl.tensor,
    DIM: tl.constexpr, BLOCK: tl.constexpr, MATH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each of `rows` times each of `others`, for heads too wide to hold at once."""
    sums = tl.zeros((rows.shape[0], others.shape[0]), tl.float32)
    for first in range(0, DIM, BLOCK):
        left = read(rows, live, first, step, DIM, BLOCK)
        right = read(others, other_live, first, other_step, DIM, BLOCK)
        sums = dot(left, tl.trans(right), sums, MATH)
    return sums


@triton.jit
def key_range(
    tile: tl.tensor, queries: tl.tensor, keys: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many keys every row of a tile sees, and how many any row sees."""
    clear, seen = keys, keys
    if CAUSAL:
        clear = tile * TILE // GROUP + keys - queries + 1  # below 0 if its first rows come before every key
        seen = tl.minimum(tl.maximum((tile * TILE + TILE - 1) // GROUP + keys - queries + 1, 0), keys)
    return clear, seen


@triton.jit
def hide(scores: tl.tensor, clear: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, CAUSAL: tl.constexpr) -> tl.tensor:
    """-inf for the keys that a row does not see, if the tile's first row sees `clear` of these."""
    later = tl.zeros((scores.shape[0],), tl.int32)
    if CAUSAL:
        later = (tile * scores.shape[0] % GROUP + tl.arange(0, scores.shape[0])) // GROUP
    return tl.where(tl.arange(0, scores.shape[1])[None, :] < (later + clear)[:, None], scores, float("-inf"))
