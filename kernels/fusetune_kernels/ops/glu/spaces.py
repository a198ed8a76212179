"""The configs of the Triton and Numba kernels, and their defaults. Nothing here needs either compiler."""

from fusetune_core.gpus import power_of_two, warp_size
from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem
from fusetune_kernels.backends.pages import StreamingSpace, huge_page_choices, streaming_choices, thread_choices
from fusetune_kernels.ops.glu.problems import layouts_of, size_of
from fusetune_kernels.runtime.devices import DTYPES, FUSED_DTYPES

_CHUNKS = (1024, 4096, 16384, 65536, 262144)  # elements that a thread takes at a time
_BLOCKS = tuple(1 << power for power in range(4, 14))


def _copy_choices(p: Problem) -> tuple[bool, ...]:
    return (False, True) if layouts_of(p) - {"halves"} else (False,)


def numba_space(p: Problem, device: Device) -> Space | None:
    if p.dtype not in FUSED_DTYPES:
        return None
    elements = p["seq_len"] * p["intermediate_size"]
    return StreamingSpace(
        {
            "threads": thread_choices(device.units),
            "chunk": _CHUNKS,
            "prefetch": (False, True),
            "streaming": streaming_choices(size_of(p)),
            "huge_pages": huge_page_choices(size_of(p)),
            "copy": _copy_choices(p),
        },
        # One thread has nothing to share out.
        lambda c: c["chunk"] == _CHUNKS[-1] if c["threads"] == 1 else c["chunk"] * (c["threads"] - 1) < elements,
    )


def numba_default(p: Problem, device: Device) -> Params:
    elements = p["seq_len"] * p["intermediate_size"]
    threads = max(n for n in thread_choices(device.units) if n == 1 or n <= elements >> 13)
    return {
        "threads": threads,
        "chunk": max(n for n in _CHUNKS if threads == 1 or n * 8 * threads <= elements),
        "prefetch": True,
        "streaming": False,
        "huge_pages": huge_page_choices(size_of(p))[-1],
        "copy": "0-1" in layouts_of(p),  # PyTorch's copy transposes in blocks
    }


def _whole_row(p: Problem) -> int:
    return max(power_of_two(p["intermediate_size"]), _BLOCKS[0])


def triton_space(p: Problem, device: Device) -> Space | None:
    if p.dtype not in FUSED_DTYPES:
        return None
    default, whole = triton_default(p, device), _whole_row(p)

    def fits(c: Params) -> bool:
        tile = c["rows"] * c["block"]  # one that changes layout passes through shared memory in fp32
        return c == default or (tile <= 8192 and 4 <= tile // (32 * c["warps"]) <= 32 and c["rows"] < 2 * p["seq_len"])

    return Space(
        {
            "rows": (1, 2, 4, 8, 16, 32, 64),
            "block": tuple(block for block in _BLOCKS if min(whole, 32) <= block <= whole),
            "warps": (1, 2, 4, 8, 16),
            "copy": _copy_choices(p),
        },
        fits,
    )


def triton_default(p: Problem, device: Device) -> Params:
    """Eight elements a thread, in the widest block that pads a row by at most an eighth."""
    width, widest = p["intermediate_size"], min(_whole_row(p), 1024)
    if "0-1" in layouts_of(p):  # a tile takes a memory sector's worth of neighbouring rows
        widest = min(widest, 1024 * DTYPES[p.dtype].itemsize // 32)
    block = max(n for n in _BLOCKS if n <= widest and (n <= 64 or 8 * (-width % n) <= width))
    return {"rows": 1024 // block, "block": block, "warps": 128 // warp_size(device.arch), "copy": False}
