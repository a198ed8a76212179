"""The configs of the Triton and Numba kernels, and their defaults. Nothing here needs either compiler."""

import math

from fusetune_core.gpus import power_of_two
from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem
from fusetune_kernels.backends.pages import huge_page_choices, thread_choices
from fusetune_kernels.ops.norm.problems import shape_of
from fusetune_kernels.runtime.devices import DTYPES, FUSED_DTYPES

_BY_COLUMNS = ("1-2", "0-2")
_BLOCKS = tuple(1 << power for power in range(4, 16))


def _size(p: Problem) -> int:
    return math.prod(shape_of(p)) * DTYPES[p.dtype].itemsize


def _fusable(p: Problem) -> bool:
    return p.dtype in FUSED_DTYPES and "fp64" not in (p["weight"], p.axes.get("bias"))


def _copy_choices(p: Problem) -> tuple[bool, ...]:
    return (False,) if (p["transpose"], p["grad_layout"]) == ("none", "dense") else (False, True)


def numba_space(p: Problem, device: Device) -> Space | None:
    if not _fusable(p):
        return None
    rows = p["seq_len"] * p["batch"]
    return Space(
        {
            "threads": tuple(n for n in thread_choices(device.units) if n == 1 or n <= rows),
            "parts": (1, 4, 16),  # for each thread
            "prefetch": (False, True) if rows > 1 else (False,),
            "streaming": (False, True),
            "huge_pages": huge_page_choices(_size(p)),
            "copy": _copy_choices(p),
        },
        lambda c: c["parts"] == 1 or 1 < c["threads"] <= rows // c["parts"],
    )


def numba_default(p: Problem, device: Device) -> Params:
    size, rows = _size(p), p["seq_len"] * p["batch"]
    threads = max(n for n in thread_choices(device.units) if n == 1 or n <= min(size >> 15, rows))
    return {
        "threads": threads,
        "parts": 4 if threads > 1 and rows >= 512 * threads else 1,
        "prefetch": rows > 1,
        "streaming": False,
        "huge_pages": huge_page_choices(size)[-1],
        "copy": False,
    }


def triton_space(p: Problem, device: Device) -> Space | None:
    if not _fusable(p):
        return None
    backward, default = p.pass_ == "backward", triton_default(p, device)
    whole = max(power_of_two(p["hidden_size"]), _BLOCKS[0])

    def fits(c: Params) -> bool:
        tile = c["rows"] * c["block"]
        # A tile of several rows, or one that changes layout, may pass through shared memory in fp32.
        simple = c["rows"] == 1 and not backward and p["transpose"] in ("none", "0-1")
        return c == default or (
            2 <= tile // (32 * c["warps"]) <= (32 if backward else 64)
            and (simple or tile <= 8192)
            and c["rows"] < 2 * p["seq_len"] * p["batch"]
        )

    return Space(
        {
            "rows": (1, 2, 4, 8, 16, 32, 64),
            "block": tuple(block for block in _BLOCKS if min(whole, 128) <= block <= whole),
            "warps": (1, 2, 4, 8, 16),
            **({"programs": tuple(device.units * n for n in (1, 2, 4, 8, 16))} if backward else {}),
            "copy": _copy_choices(p),
        },
        fits,
    )


def triton_default(p: Problem, device: Device) -> Params:
    """Whole rows where registers allow, and about 16 elements a thread. No length changes the compiled kernel."""
    backward, whole = p.pass_ == "backward", max(power_of_two(p["hidden_size"]), _BLOCKS[0])
    by_columns = [layout for layout in (p["transpose"], p["grad_layout"]) if layout in _BY_COLUMNS]
    if by_columns:  # neighbouring rows share memory sectors, so a tile takes a sector's worth of them
        rows = min(32 // DTYPES[p.dtype].itemsize, 16 if "0-2" in by_columns else power_of_two(p["batch"]))
        block = min(whole, (2048 if backward else 4096) // rows)
    elif "strided" in (p["transpose"], p["grad_layout"]):  # each element has its own address, which takes registers
        block = min(whole, 2048 if backward else 4096)
        rows = min(max(1024 // block, 1), 64)
    else:
        block = whole if whole <= (8192 if backward else 16384) else 4096
        rows = min(max((2048 if backward else 1024) // block, 1), 64)
    each = 8 if by_columns or "strided" in (p["transpose"], p["grad_layout"]) or rows * block <= 1024 else 16
    chosen = {"rows": rows, "block": block, "warps": min(max(rows * block // (32 * each), 1), 16), "copy": False}
    return chosen | {"programs": device.units * (2 if rows * block >= 4096 else 4)} if backward else chosen
