"""The configs of the Triton and Numba kernels, and their defaults. Nothing here needs either compiler."""

from fusetune_core.gpus import power_of_two, warp_size
from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem
from fusetune_kernels.backends.pages import StreamingSpace, huge_page_choices, streaming_choices, thread_choices
from fusetune_kernels.ops.rope.problems import layout_of, rotary_size, size_of
from fusetune_kernels.runtime.devices import DTYPES, FUSED_DTYPES

MAX_HEAD_DIM = 1024  # wider heads go to PyTorch


def _fusable(p: Problem) -> bool:
    return p.dtype in FUSED_DTYPES and p["head_dim"] <= MAX_HEAD_DIM


def _copy_choices(p: Problem) -> tuple[bool, ...]:
    return (False,) if layout_of(p) == "none" else (False, True)


def numba_space(p: Problem, device: Device) -> Space | None:
    if not _fusable(p):
        return None
    by_heads = layout_of(p) in ("none", "0-1", "heads-first") and p["variant"] != "packed" and p["seq_len"] > 1
    return StreamingSpace(
        {
            "threads": thread_choices(device.units),
            "tile": tuple(tile for tile in (1, 4, 16, 64, 256) if tile < 4 * max(p["seq_len"], 1)),
            "order": ("seq", *["batch"] * (p["batch"] > 1), *["heads"] * by_heads),
            "streaming": streaming_choices(size_of(p)),
            "huge_pages": huge_page_choices(size_of(p)),
            "copy": _copy_choices(p),
        }
    )


def numba_default(p: Problem, device: Device) -> Params:
    size = size_of(p)
    threads = max(n for n in thread_choices(device.units) if n == 1 or n <= size >> 15)
    by_heads = layout_of(p) == "heads-first" and p["variant"] != "packed" and p["seq_len"] > 1
    tile = max(n for n in (1, 4, 16, 64, 256) if n == 1 or n * (2 if by_heads else 4) * threads <= p["seq_len"])
    return {
        "threads": threads,
        "tile": tile,
        "order": "heads" if by_heads else "batch" if p["seq_len"] < 4 * threads <= 2 * p["batch"] else "seq",
        "streaming": False,
        "huge_pages": huge_page_choices(size)[-1],
        "copy": False,
    }


def _tile_channels(p: Problem) -> int:
    """The channels of one head that a program holds at once, padding included."""
    return sum(power_of_two(n) for n in (max(rotary_size(p), 2), p["head_dim"] - rotary_size(p)) if n > 0)


def triton_space(p: Problem, device: Device) -> Space | None:
    if not _fusable(p):
        return None
    channels, item, default = _tile_channels(p), DTYPES[p.dtype].itemsize, triton_default(p, device)

    def fits(c: Params) -> bool:
        tile = c["tokens"] * c["heads"] * channels
        # Shared memory holds the tiles in flight, their tables, and one tile in fp32 while it changes layout.
        shared = (c["stages"] - 1) * tile * item + tile * 4
        return c == default or (
            2 <= tile // (32 * c["warps"]) <= 64
            and shared <= 48 * 1024
            and c["stages"] <= c["steps"]
            and c["heads"] * c["steps"] < 2 * p["heads"]
        )

    return Space(
        {
            "tokens": (1, 2, 4, 8, 16),
            "heads": (1, 2, 4, 8, 16, 32, 64),
            "steps": (1, 2, 4, 8, 16),
            "warps": (1, 2, 4, 8),
            "stages": (1, 2, 3),
            "copy": _copy_choices(p),
        },
        fits,
    )


def triton_default(p: Problem, device: Device) -> Params:
    """Eight pairs a thread, which is a 128-bit load of each half, and as many steps as leave every SM several programs.

    A tile of at most 16 heads has an angle for each thread, so no cosine is computed twice.
    """
    channels, pairs, all_heads = _tile_channels(p), power_of_two(rotary_size(p) // 2), power_of_two(p["heads"])
    rows = 1 << max((4096 // channels).bit_length() - 1, 0)  # of one head of one token
    heads = min(all_heads, rows, 32 if layout_of(p) == "2-3" else 16)  # that layout is contiguous along the heads
    tokens = min(max(min(1024 // pairs, rows) // heads, 1), 16)
    each = 16 if heads == all_heads else 8  # with no second step, a thread takes two loads' worth at once
    threads = tokens * heads * max(pairs, channels * each // 64) // each
    warps = max(n for n in (1, 2, 4, 8) if n == 1 or n * warp_size(device.arch) <= threads)
    steps = min(all_heads // heads, 16) if p["seq_len"] * p["batch"] >= 4 * tokens * device.units else 1
    return {"tokens": tokens, "heads": heads, "steps": steps, "warps": warps, "stages": 1, "copy": False}
