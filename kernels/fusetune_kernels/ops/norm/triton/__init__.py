"""The norms in Triton: binds a call to the kernels beside this file."""

import math
from typing import Any

import torch
import triton

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.triton.launch import TritonLaunch
from fusetune_kernels.backends.triton.math import unit_of
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.norm.arguments import Options, Rows, output_dtype, stats_shape
from fusetune_kernels.ops.norm.spaces import ADDED
from fusetune_kernels.ops.norm.torch import launch_for
from fusetune_kernels.ops.norm.triton.backward import norm_add_sums, norm_backward, norm_row_means
from fusetune_kernels.ops.norm.triton.forward import norm_forward

Tensor = torch.Tensor

_SUM_TILE = 2048  # elements of the programs' sums that are added at once


def _units(fields: dict[str, int]) -> dict[str, int]:
    """How many elements of each input one load may take: see `rows.aligned`. UNIT divides the inner rows."""
    units = {"UNIT": 1}
    for name in ("x", "added", "grad"):
        outer, middle, inner, column = (fields[f"{name}_{axis}"] for axis in ("outer", "middle", "inner", "column"))
        along = unit_of(outer, middle, inner) if column == 1 else 1
        across = math.gcd(8, outer, middle, column, fields["inner"]) if inner == 1 else 1
        units |= {f"{name.upper()}_ALONG": along, f"{name.upper()}_ACROSS": across, "UNIT": max(units["UNIT"], across)}
    return units


def prepare(problem: Problem, params: Params, *args: Any) -> Launch:
    x, weight, bias, added, grad, _, options = args
    if x.numel() == 0:
        return launch_for(x)
    params = ADDED | dict(params)
    g = Rows.of(x, weight, bias, added, grad, options, params["copy"])
    block = min(params["block"], triton.next_power_of_2(g.width))
    blocks, tiles = triton.cdiv(g.width, block), g.count // g.fields["inner"] * -(-g.fields["inner"] // params["rows"])
    programs = min(tiles, triton.cdiv(params.get("programs", 1), blocks))
    kinds = 0 if not options.training else 2 if bias is not None else 1 if weight is not None else 0
    columns = min(max(triton.next_power_of_2(g.width) // 128, 32), _SUM_TILE)
    known = g.fields | _units(g.fields) | {
        "eps": float(options.eps), "rows": g.count, "tiles": tiles, "programs": programs,
        "WIDTH": g.width, "CENTERED": options.centered, "ROUNDING": options.rounding,
        "ROWS": params["rows"], "BLOCK": block, "SUMS": kinds, "PARTS": _SUM_TILE // columns, "COLUMNS": columns,
        "STAGES": params["stages"],
    }  # fmt: skip

    def bind(kernel: Any, grid: int, warps: int = params["warps"]) -> TritonLaunch:
        fixed = {name: known[name] for name in kernel.arg_names if name in known}
        return TritonLaunch(kernel, grid, x.device, fixed, num_warps=warps)

    shape, per_row, sums_shape = tuple(x.shape), stats_shape(x, options), (programs, kinds, g.width)
    out_dtype = output_dtype(x.dtype, None if weight is None else weight.dtype, options.rounding)
    if grad is None:
        normalize = bind(norm_forward, tiles)
    else:
        row_means, gradients = bind(norm_row_means, tiles), bind(norm_backward, programs * blocks)
        add_sums = bind(norm_add_sums, triton.cdiv(g.width, columns), 4)

    def forward(
        x: Tensor, weight: Any, bias: Any, residual: Any, grad: Any, stats: Any, options: Options
    ) -> tuple[Any, ...]:
        out, total = x.new_empty(shape, dtype=out_dtype), None if residual is None else x.new_empty(shape)
        stats = x.new_empty(per_row, dtype=torch.float32) if options.training else None
        normalize(x, weight, bias, residual, out, total, stats)
        return out, total, stats

    def backward(
        x: Tensor, weight: Any, bias: Any, added: Any, grad: Any, stats: Any, options: Options
    ) -> tuple[Any, ...]:
        dx, means = x.new_empty(shape), stats.new_empty(per_row) if blocks > 1 else None
        if means is not None:
            row_means(x, weight, grad, stats, means)
        sums = stats.new_empty(sums_shape) if kinds else None
        gradients(x, weight, added, grad, stats, means, dx, sums)
        if sums is None:
            return dx, None, None
        d_weight = None if weight is None else weight.new_empty(options.shape)
        d_bias = None if bias is None else bias.new_empty(options.shape)
        add_sums(sums, d_weight, d_bias)
        return dx, d_weight, d_bias

    return g.copying_first(forward if grad is None else backward, args[5])
