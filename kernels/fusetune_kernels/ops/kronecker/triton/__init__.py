"""The factor update in Triton. One launch computes a triangle of both Gram products and blends it into both sides."""

import torch
import triton

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.triton.descriptors import Blocks, DescriptorLaunch
from fusetune_kernels.backends.triton.launch import TritonLaunch
from fusetune_kernels.backends.triton.math import unit_of
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.kronecker.arguments import lerp_terms
from fusetune_kernels.ops.kronecker.spaces import ADDED
from fusetune_kernels.ops.kronecker.triton.order import count_in_bands, count_in_groups
from fusetune_kernels.ops.kronecker.triton.update import update_factors


def _tiles(size: int, params: Params) -> int:
    side = triton.cdiv(size, params["tile"] * params["span"])
    return params["span"] * (count_in_bands(side) if params["programs"] else count_in_groups(side, params["group"]))


def _operands(grad: torch.Tensor, transposed: bool, params: Params) -> list[Blocks | None]:
    """Both operands of the left product, then of the right. A square tile's second operand uses the first's blocks."""
    order = -1 if transposed else 1
    tile, width, depth = params["tile"], params["tile"] * params["span"], params["depth"]

    def blocks(*block: int) -> Blocks:
        return Blocks("grad", grad.dtype, grad.shape[::order], grad.stride()[::order], block[::order])

    return [
        *(blocks(tile, depth), blocks(width, depth) if width > tile else None),
        *(blocks(depth, tile), blocks(depth, width) if width > tile else None),
    ]


def prepare(
    problem: Problem, params: Params, left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: float
) -> Launch:
    params = {**ADDED, **params}
    rows, columns = grad.shape
    left_tiles, right_tiles = _tiles(rows, params), _tiles(columns, params)
    programs = min(left_tiles + right_tiles, params["programs"] or left_tiles + right_tiles)
    described = params["loads"] != "pointers"
    transposed = described and problem["transpose"] == "0-1"
    aligned = {
        "rows": rows, "columns": columns, "row_step": grad.stride(0), "column_step": grad.stride(1),
        "left_outer": max(left.stride()), "right_outer": max(right.stride()),
    }  # fmt: skip
    fixed = {
        **aligned, **{f"{name.upper()}_UNIT": unit_of(value) for name, value in aligned.items()},
        "left_tiles": left_tiles, "right_tiles": right_tiles,
        "left_inner": min(left.stride()), "right_inner": min(right.stride()),
        "TILE": params["tile"], "WIDTH": params["tile"] * params["span"], "DEPTH": params["depth"],
        "GROUP": params["group"], "MATH": params["math"], "PARTS": params["parts"], "TRANSPOSED": transposed,
        "SPECIALISED": params["loads"] == "specialised", "PERSISTENT": params["programs"] > 0,
    }  # fmt: skip
    options = {"num_warps": params["warps"], "num_stages": params["stages"]}
    kernel: DescriptorLaunch | TritonLaunch
    if described:
        operands = _operands(grad, transposed, params)
        kernel, absent = DescriptorLaunch(update_factors, programs, grad.device, fixed, operands, **options), 0
    else:
        kernel, absent = TritonLaunch(update_factors, programs, grad.device, fixed, **options), 4
    no_descriptors = (None,) * absent

    def launch(left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: float) -> None:
        coefficient, from_end = lerp_terms(weight)
        kernel(left, right, grad, *no_descriptors, floats=(coefficient, float(from_end)))

    return launch
