"""The factor update in Triton. One launch computes a triangle of both Gram products and blends it into both sides."""

import torch
import triton
import triton.language as tl

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.triton.launch import TritonLaunch
from fusetune_kernels.backends.triton.math import dot, multiple, unit_of
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.kronecker.arguments import lerp_terms


@triton.jit
def _blend(at: tl.tensor, mask: tl.tensor, gram: tl.tensor, coefficient: tl.tensor, from_end: tl.tensor) -> None:
    old = tl.load(at, mask, other=0.0)
    tl.store(at, tl.fma(coefficient, gram - old, tl.where(from_end != 0, gram, old)), mask)


@triton.jit
def _tile(
    program: tl.tensor, factor: tl.tensor, grad: tl.tensor, coefficient: tl.tensor, from_end: tl.tensor,
    size: tl.tensor, depth: tl.tensor, row_step: tl.tensor, depth_step: tl.tensor, outer: tl.tensor, inner: tl.tensor,
    TILE: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, MATH: tl.constexpr,
) -> None:  # fmt: skip
    # Programs walk the lower triangle in squares of GROUP tiles a side, which share their inputs in L2.
    square = program // (GROUP * GROUP)
    band = ((tl.sqrt(8.0 * square + 1.0) - 1.0) * 0.5).to(tl.int32)
    band += ((band + 1) * (band + 2) // 2 <= square).to(tl.int32)  # the square root is approximate
    band -= (band * (band + 1) // 2 > square).to(tl.int32)
    i = band * GROUP + program % GROUP
    j = (square - band * (band + 1) // 2) * GROUP + program // GROUP % GROUP
    if (j <= i) & (i * TILE < size):
        rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
        k = tl.arange(0, DEPTH)
        wide_rows, wide_columns, wide_k = rows.to(tl.int64), columns.to(tl.int64), k.to(tl.int64)
        a_at = grad + wide_rows[:, None] * row_step + wide_k[None, :] * depth_step
        b_at = grad + wide_k[:, None] * depth_step + wide_columns[None, :] * row_step
        advance = tl.cast(depth_step, tl.int64) * DEPTH
        gram = tl.zeros((TILE, TILE), tl.float32)
        # If the loop could be skipped, ptxas would wait after each of Hopper's products.
        for start in range(0, tl.maximum(depth, 1), DEPTH):
            a = tl.load(a_at, (rows[:, None] < size) & (start + k[None, :] < depth), other=0.0)
            b = tl.load(b_at, (start + k[:, None] < depth) & (columns[None, :] < size), other=0.0)
            gram = dot(a, b, gram, MATH)
            a_at += advance
            b_at += advance
        mask = (rows[:, None] < size) & (columns[None, :] < size)
        _blend(factor + wide_rows[:, None] * outer + wide_columns[None, :] * inner, mask, gram, coefficient, from_end)
        if j < i:
            mirrored = factor + wide_rows[:, None] * inner + wide_columns[None, :] * outer
            _blend(mirrored, mask, gram, coefficient, from_end)


@triton.jit(do_not_specialize=["left_programs"])
def _update(
    left: tl.tensor, right: tl.tensor, grad: tl.tensor, coefficient: tl.tensor, from_end: tl.tensor,
    left_programs: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_step: tl.tensor, column_step: tl.tensor,
    left_outer: tl.tensor, left_inner: tl.tensor, right_outer: tl.tensor, right_inner: tl.tensor,
    TILE: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, MATH: tl.constexpr,
    ROWS_UNIT: tl.constexpr, COLUMNS_UNIT: tl.constexpr, ROW_STEP_UNIT: tl.constexpr, COLUMN_STEP_UNIT: tl.constexpr,
    LEFT_OUTER_UNIT: tl.constexpr, RIGHT_OUTER_UNIT: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = multiple(rows, ROWS_UNIT), multiple(columns, COLUMNS_UNIT)
    row_step, column_step = multiple(row_step, ROW_STEP_UNIT), multiple(column_step, COLUMN_STEP_UNIT)
    left_outer, right_outer = multiple(left_outer, LEFT_OUTER_UNIT), multiple(right_outer, RIGHT_OUTER_UNIT)
    program, coefficient = tl.program_id(0), tl.cast(coefficient, tl.float32)
    if program < left_programs:
        _tile(
            program, left, grad, coefficient, from_end, rows, columns, row_step, column_step, left_outer, left_inner,
            TILE, DEPTH, GROUP, MATH,
        )  # fmt: skip
    else:
        _tile(
            program - left_programs, right, grad, coefficient, from_end, columns, rows, column_step, row_step,
            right_outer, right_inner, TILE, DEPTH, GROUP, MATH,
        )  # fmt: skip


def _programs(size: int, params: Params) -> int:
    squares = triton.cdiv(size, params["tile"] * params["group"])
    return squares * (squares + 1) // 2 * params["group"] ** 2


def prepare(
    problem: Problem, params: Params, left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: float
) -> Launch:
    rows, columns = grad.shape
    aligned = {
        "rows": rows, "columns": columns, "row_step": grad.stride(0), "column_step": grad.stride(1),
        "left_outer": max(left.stride()), "right_outer": max(right.stride()),
    }  # fmt: skip
    kernel = TritonLaunch(
        _update,
        _programs(rows, params) + _programs(columns, params),
        grad.device,
        {
            **aligned, **{f"{name.upper()}_UNIT": unit_of(value) for name, value in aligned.items()},
            "left_programs": _programs(rows, params),
            "left_inner": min(left.stride()), "right_inner": min(right.stride()),
            "TILE": params["tile"], "DEPTH": params["depth"], "GROUP": params["group"], "MATH": params["math"],
        },
        num_warps=params["warps"],
        num_stages=params["stages"],
    )  # fmt: skip

    def launch(left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: float) -> None:
        coefficient, from_end = lerp_terms(weight)
        kernel(left, right, grad, floats=(coefficient, float(from_end)))

    return launch
