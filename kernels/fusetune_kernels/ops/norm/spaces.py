"""The configs of the Triton and Numba kernels, and their defaults. Nothing here needs either compiler."""

import math
from typing import Any

from fusetune_core.gpus import power_of_two, shared_limit
from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem
from fusetune_kernels.backends.pages import StreamingSpace, huge_page_choices, streaming_choices, thread_choices
from fusetune_kernels.ops.norm.arguments import output_dtype
from fusetune_kernels.ops.norm.problems import parameter_dtype, shape_of
from fusetune_kernels.runtime.devices import DTYPES, FUSED_DTYPES

ADDED: dict[str, Any] = {"stages": 1}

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
    return StreamingSpace(
        {
            "threads": tuple(n for n in thread_choices(device.units) if n == 1 or n <= rows),
            "parts": (1, 4, 16),  # for each thread
            "prefetch": (False, True) if rows > 1 else (False,),
            "streaming": streaming_choices(_size(p)),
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


def _by_rows(p: Problem) -> bool:
    """Whether each row of the input and of the gradient lies together in memory."""
    return p["transpose"] in ("none", "0-1") and p["grad_layout"] in ("dense", "0-1")


def pipeline_bytes(p: Problem, c: Params, arch: str) -> int:
    """The most shared memory that the backward pass's loop takes with more than one stage."""
    tile = c["rows"] * c["block"]
    exchanged = 1024 + (0 if c["rows"] == 1 and _by_rows(p) else 4 * tile)  # for row sums, and changes of layout
    if arch.startswith("gfx"):  # AMD's compiler keeps the tiles ahead in registers
        return exchanged
    item, weight = DTYPES[p.dtype].itemsize, parameter_dtype(p, "weight")
    grad = output_dtype(DTYPES[p.dtype], weight, p.axes.get("rounding", "once")).itemsize
    stage = tile * (item + grad + item * p.axes.get("residual", 0)) + c["block"] * (weight.itemsize if weight else 0)
    return (c["stages"] - 1) * (stage + 64 * c["rows"]) + exchanged  # a statistic has a buffer for each use


def triton_space(p: Problem, device: Device) -> Space | None:
    if not _fusable(p):
        return None
    backward, default = p.pass_ == "backward", triton_default(p, device)
    whole = max(power_of_two(p["hidden_size"]), _BLOCKS[0])

    def pipelines(c: Params) -> bool:
        tiles = -(-p["seq_len"] * p["batch"] // c["rows"]) * -(-p["hidden_size"] // c["block"])
        return tiles > c["programs"] and pipeline_bytes(p, c, device.arch) <= shared_limit(device.arch)

    def fits(c: Params) -> bool:
        tile = c["rows"] * c["block"]
        # A tile of several rows, or one that changes layout, may pass through shared memory in fp32.
        simple = c["rows"] == 1 and _by_rows(p)
        return c == default or (
            2 <= tile // (32 * c["warps"]) <= (32 if backward else 64)
            and (simple or tile <= 8192)
            and c["rows"] < 2 * p["seq_len"] * p["batch"]
            and (not backward or c["stages"] == 1 or pipelines(c))
        )

    return Space(
        {
            "rows": (1, 2, 4, 8, 16, 32, 64),
            "block": tuple(block for block in _BLOCKS if min(whole, 128) <= block <= whole),
            "warps": (1, 2, 4, 8, 16),
            **({"programs": tuple(device.units * n for n in (1, 2, 4, 8, 16))} if backward else {}),
            **({"stages": (1, 2, 3, 4)} if backward else {}),
            "copy": _copy_choices(p),
        },
        fits,
        added=ADDED,
    )


def _widest_backward_row(p: Problem, device: Device) -> int:
    """A row that one block holds is read once. At 16,384 a thread has 128 registers, and other cases spill."""
    lean = "bias" not in p.axes and p.dtype != "fp32" and _by_rows(p) and p["hidden_size"] % 8 == 0
    plain = not p.axes.get("residual") and p["weight"] in ("same", "none")
    room = device.arch == "gfx942" or (plain and device.arch in ("sm_80", "sm_86", "sm_89", "sm_90"))
    return 16384 if lean and room else 8192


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
        block = whole if whole <= (_widest_backward_row(p, device) if backward else 16384) else 4096
        rows = min(max((2048 if backward else 1024) // block, 1), 64)
    each = 8 if by_columns or "strided" in (p["transpose"], p["grad_layout"]) or rows * block <= 1024 else 16
    chosen = {"rows": rows, "block": block, "warps": min(max(rows * block // (32 * each), 1), 16), "copy": False}
    resident = 1 if block > 8192 else 2 if rows * block >= 4096 else 4
    return chosen | {"programs": device.units * resident, "stages": 1} if backward else chosen
