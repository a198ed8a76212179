"""The configs of the Triton and Numba kernels, and their defaults. Nothing here needs either compiler."""

from fusetune_core.gpus import shared_limit
from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem, Scalar
from fusetune_kernels.backends.pages import huge_page_choices, thread_choices
from fusetune_kernels.backends.triton.descriptors import DESCRIPTOR_ARCHS
from fusetune_kernels.ops.kronecker.problems import flops
from fusetune_kernels.runtime.devices import DTYPES, FUSED_DTYPES

# What a stored Triton config without these means.
ADDED: Params = {"span": 1, "parts": 1, "programs": 0, "loads": "pointers"}
_ROOMY = ("sm_80", "sm_90", "sm_100")  # in shared memory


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


def _loads(p: Problem, device: Device) -> tuple[str, ...]:
    line = p["rows" if p["transpose"] == "0-1" else "columns"] * DTYPES[p.dtype].itemsize
    if device.arch not in DESCRIPTOR_ARCHS or p["transpose"] == "strided" or line % 16:
        return ("pointers",)
    specialised = ("specialised",) if device.arch == "sm_100" and p.dtype != "fp32" else ()
    return "pointers", "descriptors", *specialised


def _designs(p: Problem, device: Device) -> dict[str, tuple[Scalar, ...]]:
    """The values of the parameters in ADDED. They serve the largest tile, and would only dilute a small search."""
    if device.arch not in _ROOMY or max(p["rows"], p["columns"]) < 1024:
        return {name: (value,) for name, value in ADDED.items()}
    return {
        "span": (1,) if p.dtype == "fp32" else (1, 2),
        "parts": (1, 2, 4, 8),
        "programs": (0, device.units),
        "loads": _loads(p, device),
    }


def _sound_design(p: Problem, c: Params) -> bool:
    if all(c[name] == value for name, value in ADDED.items()):
        return True
    if (c["tile"], c["warps"]) != (128, 8) or c["depth"] < 32 or (p.dtype, c["math"]) == ("fp32", "ieee"):
        return False
    # A wide tile's sums take half of a thread's registers. It spills if blended in halves, or if warps are set aside.
    return c["span"] == 1 or (c["parts"] >= 4 and c["loads"] != "specialised")


def triton_space(p: Problem, device: Device) -> Space | None:
    item = DTYPES[p.dtype].itemsize
    limit = shared_limit(device.arch)

    def fits(c: Params) -> bool:
        # Both operands are buffered for each stage; tf32x3 also keeps their high and low parts.
        buffers = c["stages"] + {"tf32x3": 2, "tf32": 1, "ieee": 0}[c["math"]]
        tile, width = c["tile"], c["tile"] * c["span"]
        shared = max(buffers * (tile + width) * c["depth"] * item, 4 * tile * width) + 1024
        return shared <= limit and 8 <= tile * width // (32 * c["warps"]) <= 128 and _sound_design(p, c)

    parameters = {
        "tile": (32, 64, 128),
        "depth": (16, 32, 64, 128),
        "group": (1, 4, 8),
        "warps": (2, 4, 8),
        "stages": (2, 3, 4),
        "math": _maths(p, device),
        **_designs(p, device),
    }
    return Space(parameters, fits, added=ADDED) if _fusable(p) else None


def triton_default(p: Problem, device: Device) -> Params:
    roomy = device.arch in _ROOMY
    narrow_loads = p["transpose"] == "strided" or p["rows"] % 8 or p["columns"] % 8
    spills = p.dtype == "fp32" and (device.arch == "sm_80" or narrow_loads)
    large = roomy and not spills and (p["rows"] // 128) ** 2 + (p["columns"] // 128) ** 2 >= 2 * device.units
    shallow = large and device.arch == "sm_80"  # Ampere holds the operands in registers too, and would spill
    return {
        "tile": 128 if large else 64,
        "depth": 32 if p.dtype == "fp32" or shallow else 64,
        "group": 8 if max(p["rows"], p["columns"]) >= 2048 else 1,
        "warps": 8 if large else 4,
        "stages": 4 if shallow else 3 if roomy else 2,
        "math": _maths(p, device)[0],
        **ADDED,
    }
