"""The gated activations in Triton. A program takes one tile, in either pass."""

from typing import Any

import torch
import triton
import triton.language as tl

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.triton.launch import TritonLaunch
from fusetune_kernels.backends.triton.math import multiple, unit_of
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.glu.arguments import INPUTS, Rows, output_strides

Tensor = torch.Tensor


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope, by PyTorch's formulas, so that infinities give what they give there."""
    if ACTIVATION == "silu":
        denominator = 1 + tl.exp(-x)
        sigmoid = 1 / denominator
        value, slope = x / denominator, sigmoid * (1 + x * (1 - sigmoid))
    elif ACTIVATION == "gelu-tanh":
        square = x * x
        tanh = 2 / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * square * x))) - 1  # 2√(2/π)
        value = 0.5 * x * (1 + tanh)
        slope = 0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * 0.7978845608028654 * (1 + 0.134145 * square)
    else:
        below = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
        value, slope = x * below, below + x * (tl.exp(-0.5 * x * x) * 0.3989422804014327)  # 1/√(2π)
    return value, slope


@triton.jit
def _load(
    start: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor, inner: tl.tensor,
    outer_step: tl.tensor, inner_step: tl.tensor, column_step: tl.tensor, ALONG: tl.constexpr, ACROSS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if inner is None:
        start += row * multiple(inner_step, ALONG)
    else:
        start += row // inner * multiple(outer_step, ALONG) + row % inner * multiple(inner_step, ALONG)
    return tl.load(start + column * multiple(column_step, ACROSS), mask, other=0.0).to(tl.float32)


# `inner` is None where one stride leads from each row to the next.
@triton.jit(do_not_specialize_on_alignment=["rows", "inner"])
def _glu(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, out: tl.tensor, d_up: tl.tensor,
    rows: tl.tensor, inner: tl.tensor, width: tl.tensor,
    gate_outer: tl.tensor, gate_inner: tl.tensor, gate_column: tl.tensor,
    up_outer: tl.tensor, up_inner: tl.tensor, up_column: tl.tensor,
    grad_outer: tl.tensor, grad_inner: tl.tensor, grad_column: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS_UNIT: tl.constexpr, WIDTH_UNIT: tl.constexpr, GATE_ALONG: tl.constexpr, GATE_ACROSS: tl.constexpr,
    UP_ALONG: tl.constexpr, UP_ACROSS: tl.constexpr, GRAD_ALONG: tl.constexpr, GRAD_ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = gate.dtype.element_ty
    rows, width = multiple(rows, ROWS_UNIT), multiple(width, WIDTH_UNIT)
    program, blocks = tl.program_id(0), (width - 1) // BLOCK + 1
    row = (program // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask, at = (row < rows) & (column < width), row * width + column
    x = _load(gate, row, column, mask, inner, gate_outer, gate_inner, gate_column, GATE_ALONG, GATE_ACROSS)
    u = _load(up, row, column, mask, inner, up_outer, up_inner, up_column, UP_ALONG, UP_ACROSS)
    if grad is not None:
        g = _load(grad, row, column, mask, inner, grad_outer, grad_inner, grad_column, GRAD_ALONG, GRAD_ACROSS)
    value, slope = _activate(x, ACTIVATION)
    value = value.to(dtype).to(tl.float32)
    if grad is None:
        tl.store(out + at, (value * u).to(dtype), mask)
    else:
        tl.store(out + at, ((g * u).to(dtype).to(tl.float32) * slope).to(dtype), mask)
        tl.store(d_up + at, (g * value).to(dtype), mask)


def _units(g: Rows) -> dict[str, int]:
    """What divides the sizes and strides. A load takes elements ALONG a row, or ACROSS neighbouring rows."""
    units = {"ROWS_UNIT": 1, "WIDTH_UNIT": unit_of(g.width)}
    for name in INPUTS:
        outer, inner, column = (g.strides[f"{name}_{axis}"] for axis in ("outer", "inner", "column"))
        units[f"{name.upper()}_ALONG"] = unit_of(outer, inner) if column == 1 else 1
        units[f"{name.upper()}_ACROSS"] = unit_of(column) if inner == 1 else 1
        if inner == 1 and column > 1:
            units["ROWS_UNIT"] = min(g.count & -g.count, 8)
    return units


def prepare(problem: Problem, params: Params, gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Launch:
    shape, strides, g = tuple(gate.shape), output_strides(gate.shape), Rows.of(gate, up, grad, params["copy"])
    kernel = TritonLaunch(
        _glu,
        triton.cdiv(g.count, params["rows"]) * triton.cdiv(g.width, params["block"]),
        gate.device,
        {
            "rows": g.count, "inner": None if g.inner == g.count else g.inner, "width": g.width, **g.strides,
            "ACTIVATION": activation, "ROWS": params["rows"], "BLOCK": params["block"], **_units(g),
        },
        num_warps=params["warps"],
    )  # fmt: skip

    def launch(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Any:
        out = gate.new_empty_strided(shape, strides)
        d_up = None if grad is None else gate.new_empty_strided(shape, strides)
        kernel(gate, up, grad, out, d_up)
        return out if grad is None else (out, d_up)

    return g.copying_first(launch)
