"""What the Triton kernels add for a window or a key mask. Calls with neither compile none of it.

A `key_mask` is None, or points at the sequence's first key. A query's position is that of the key which it aligns with.
"""

import triton
import triton.language as tl

_SCAN = tl.constexpr(1024)


@triton.jit
def _real_keys(key_mask: tl.tensor, start: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first real key in a range, the key after the last, and their number. The host never has to read the mask."""
    first, after, count = end, start, start * 0
    for at in tl.range(start, end, _SCAN, num_stages=1):
        key = at + tl.arange(0, _SCAN)
        real = tl.load(key_mask + key, key < end, other=0) != 0
        first = tl.minimum(first, tl.min(tl.where(real, key, end), 0))
        after = tl.maximum(after, tl.max(tl.where(real, key + 1, start), 0))
        count += tl.sum(real.to(tl.int32), 0)
    return first, tl.maximum(after, first), count


@triton.jit
def narrowed_range(
    tile: tl.tensor, queries: tl.tensor, keys: tl.tensor, key_mask: tl.tensor, window: tl.tensor,
    GROUP: tl.constexpr, TILE: tl.constexpr, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Some row of a tile may see the keys from `first` to `seen`. Every row sees those from `opened` to `clear`."""
    earliest = tile * TILE // GROUP + keys - queries
    latest = tl.minimum((tile * TILE + TILE - 1) // GROUP + keys - queries, keys - 1)
    first, opened, clear, seen = tile * 0, tile * 0, keys, keys
    if WINDOWED:
        first, opened = tl.maximum(earliest - window + 1, 0), latest - window + 1
        clear, seen = earliest + window, latest + window
    if CAUSAL:
        clear, seen = earliest + 1, latest + 1
    seen = tl.maximum(tl.minimum(seen, keys), first)
    if key_mask is not None:
        first, seen, count = _real_keys(key_mask, first, seen)
        clear = tl.where(count < seen - first, first, clear)  # there are holes
    return first, opened, tl.minimum(clear, seen), seen


@triton.jit
def clear_steps(
    low: tl.tensor, high: tl.tensor, opened: tl.tensor, clear: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of the steps from `low` to `high`, the range of those that need no mask."""
    edge = low + tl.maximum(tl.minimum(clear, high) - low, 0) // STEP * STEP
    return tl.minimum(low + (tl.maximum(opened - low, 0) + STEP - 1) // STEP * STEP, edge), edge


@triton.jit
def real_among(key_mask: tl.tensor, start: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Which of the `live` keys from `start` are real."""
    if key_mask is not None:
        live = tl.load(key_mask + start + tl.arange(0, live.shape[0]), live, other=0) != 0
    return live


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def in_band(
    distance: tl.tensor, window: tl.tensor, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Whether a query sees the key that is this far before its position."""
    visible = tl.full(distance.shape, True, tl.int1)
    if WINDOWED:
        visible = distance < window
    if CAUSAL:
        visible &= distance >= 0
    elif WINDOWED:
        visible &= distance > -window
    return visible


@triton.jit
def hide_unseen(
    scores: tl.tensor, ahead: tl.tensor, real: tl.tensor, window: tl.tensor,
    CAUSAL: tl.constexpr, WINDOWED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """-inf for the keys that a row does not see, if its position is `ahead` of the first of these."""
    distance = ahead[:, None] - tl.arange(0, scores.shape[1])[None, :]
    return tl.where(in_band(distance, window, CAUSAL, WINDOWED) & real[None, :], scores, float("-inf"))
