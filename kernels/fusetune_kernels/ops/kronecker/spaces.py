"""The configs of the Triton and Numba kernels, and their defaults. Nothing here needs either compiler."""

from fusetune_core.gpus import shared_limit
from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem
from fusetune_kernels.backends.pages import huge_page_choices, thread_choices
from fusetune_kernels.ops.kronecker.problems import flops
from fusetune_kernels.runtime.devices import DTYPES, FUSED_DTYPES


def _fusable(p: Problem) -> bool:
    return p.dtype in FUSED_DTYPES and p["factor_dtype"] == "fp32" and p["rows"] * p["columns"] > 0


def numba_space(p: Problem, device: Device) -> Space | None:
    parameters = {
        "threads": thread_choices(device.units),
        "tile": (32, 64, 96, 128, 192, 256),
        "depth": (64, 128, 192, 256, 512),
        "huge_pages": huge_page_choices(4 * p["rows"] * p["columns"]),
    }
    return Space(parameters) if _fusable(p) else None


def numba_default(p: Problem, device: Device) -> Params:
    threads = max(n for n in thread_choices(device.units) if n == 1 or n <= flops(p) >> 20)
    side = min(p["rows"], p["columns"])
    tile = max(n for n in (32, 64, 128, 256) if n == 32 or (side // n) ** 2 >= 8 * threads)
    huge_pages = huge_page_choices(4 * p["rows"] * p["columns"])[-1]
    return {"threads": threads, "tile": tile, "depth": 128, "huge_pages": huge_pages}


def _maths(p: Problem, device: Device) -> tuple[str, ...]:
    """How fp32 is multiplied, the default first. Three TF32 products keep fp32's accuracy on NVIDIA's tensor cores."""
    if p.dtype != "fp32" or device.arch.startswith("gfx"):
        return ("ieee",)
    return ("tf32", "ieee") if p["tf32"] else ("tf32x3", "ieee")


def triton_space(p: Problem, device: Device) -> Space | None:
    item = DTYPES[p.dtype].itemsize
    limit = shared_limit(device.arch)

    def fits(c: Params) -> bool:
        # Both operands are buffered for each stage; tf32x3 also keeps their high and low parts.
        buffers = c["stages"] + {"tf32x3": 2, "tf32": 1, "ieee": 0}[c["math"]]
        shared = max(buffers * 2 * c["tile"] * c["depth"] * item, 4 * c["tile"] ** 2) + 1024
        return shared <= limit and 8 <= c["tile"] ** 2 // (32 * c["warps"]) <= 128

    parameters = {
        "tile": (32, 64, 128),
        "depth": (16, 32, 64, 128),
        "group": (1, 4, 8),
        "warps": (2, 4, 8),
        "stages": (2, 3, 4),
        "math": _maths(p, device),
    }
    return Space(parameters, fits) if _fusable(p) else None


def triton_default(p: Problem, device: Device) -> Params:
    roomy = device.arch in ("sm_80", "sm_90", "sm_100")
    large = roomy and p.dtype != "fp32" and (p["rows"] // 128) ** 2 + (p["columns"] // 128) ** 2 >= 2 * device.units
    shallow = large and device.arch == "sm_80"  # Ampere holds the operands in registers too, and would spill
    return {
        "tile": 128 if large else 64,
        "depth": 32 if p.dtype == "fp32" or shallow else 64,
        "group": 8 if max(p["rows"], p["columns"]) >= 2048 else 1,
        "warps": 8 if large else 4,
        "stages": 4 if shallow else 3 if roomy else 2,
        "math": _maths(p, device)[0],
    }
