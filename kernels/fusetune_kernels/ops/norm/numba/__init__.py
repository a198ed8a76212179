"""The norms on the CPU: plans a call's memory and threads, and launches the Numba task of its pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusetune_core.axes import dtype_name
from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.pages import allocator
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.norm.arguments import Options, Rows, contiguous_strides, output_dtype, stats_shape
from fusetune_kernels.ops.norm.numba import backward as backward_pass
from fusetune_kernels.ops.norm.numba import forward as forward_pass
from fusetune_kernels.ops.norm.numba.rows import KINDS, LINE, STACK
from fusetune_kernels.ops.norm.torch import launch_for

Tensor = torch.Tensor

_AHEAD = 2048  # prefetch the first row that is at least this many bytes on


def _maker(shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> Callable[[], Tensor]:
    return allocator(shape, contiguous_strides(shape), dtype, huge_pages)


def _bind(
    params: Params, g: Rows, x: Tensor, weight: Any, bias: Any, backward: bool, options: Options
) -> tuple[Any, Any]:
    """The bound task, and a function that allocates its workspace (None if it needs none)."""
    out_dtype = output_dtype(x.dtype, None if weight is None else weight.dtype, options.rounding)
    part_rows = -(-g.count // (params["threads"] * params["parts"]))
    parts = -(-g.count // part_rows)
    threads, padded = min(params["threads"], parts), -(-g.width // 32) * 32
    sums_bytes = 4 * padded * (1 + options.centered)
    alike = all(p is not None and p.dtype == x.dtype for p in (weight, bias)[: 1 + options.centered])
    in_place = alike and not backward and options.rounding != "gemma"
    private, shared = (
        0 if in_place else sums_bytes + 4 * padded * backward,
        parts * sums_bytes * (backward and options.training),
    )

    stages, run_rows = {}, g.count
    gathered = [name for name in ("x", "added", "grad") if g.fields[f"{name}_column"] != 1]
    if any(g.fields[f"{name}_inner"] for name in gathered):  # take whole cache lines from an input stored by columns
        by_columns = any(g.fields[f"{name}_inner"] == 1 for name in gathered)
        run_rows = min(LINE // x.dtype.itemsize if by_columns else 1, g.fields["inner"])
    for name, dtype in (("x", x.dtype), ("added", x.dtype), ("grad", out_dtype)):
        stages[f"{name}_stage"] = private
        if name in gathered:
            private += (run_rows if g.fields[f"{name}_inner"] else 1) * (padded * dtype.itemsize + LINE)

    on_stack = private <= STACK
    needed = 0 if threads == 1 and private + shared <= STACK else shared + (0 if on_stack else threads * private)
    variant = dtype_name(x.dtype), dtype_name(out_dtype), options.centered
    task = backward_pass.task(*variant) if backward else forward_pass.task(*variant, in_place)
    run = task.bind(
        threads, **g.fields, **stages,
        rows=g.count, width=g.width, padded=padded, parts=parts, part_rows=part_rows, run_rows=run_rows,
        ahead=-(-_AHEAD // (g.width * x.dtype.itemsize)) * params["prefetch"], streaming=params["streaming"],
        weight_kind=0 if weight is None else KINDS[dtype_name(weight.dtype)],
        bias_kind=0 if bias is None else KINDS[dtype_name(bias.dtype)],
        weight_offset=1.0 if weight is None or options.rounding == "gemma" else -0.0,
        llama=options.rounding == "llama", eps=options.eps,
        shared_bytes=shared, private_bytes=private, on_stack=on_stack,
    )  # fmt: skip
    return run, _maker((needed // 4,), torch.float32) if needed else None


def prepare(problem: Problem, params: Params, *args: Any) -> Launch:
    x, weight, bias, added, grad, _, options = args
    if x.numel() == 0:
        return launch_for(x)
    g = Rows.of(x, weight, bias, added, grad, options, params["copy"])
    run, workspace = _bind(params, g, x, weight, bias, grad is not None, options)
    out_dtype = output_dtype(x.dtype, None if weight is None else weight.dtype, options.rounding)
    new_x, new_out = (_maker(x.shape, dtype, params["huge_pages"]) for dtype in (x.dtype, out_dtype))
    new_stats = _maker(stats_shape(x, options), torch.float32)
    new_weight, new_bias = (
        _maker(p.shape, p.dtype) if options.training and p is not None else None for p in (weight, bias)
    )
    training = options.training

    def forward(
        x: Tensor, weight: Any, bias: Any, residual: Any, grad: Any, stats: Any, options: Options
    ) -> tuple[Any, ...]:
        out, total = new_out(), None if residual is None else new_x()
        stats, spare = new_stats() if training else None, workspace and workspace()
        run(
            0, 0, x.data_ptr(), 0 if weight is None else weight.data_ptr(), 0 if bias is None else bias.data_ptr(),
            0 if residual is None else residual.data_ptr(), 0, 0 if stats is None else stats.data_ptr(),
            out.data_ptr(), 0 if total is None else total.data_ptr(), 0, 0 if spare is None else spare.data_ptr(),
        )  # fmt: skip
        return out, total, stats

    def backward(
        x: Tensor, weight: Any, bias: Any, added: Any, grad: Any, stats: Any, options: Options
    ) -> tuple[Any, ...]:
        dx, spare = new_x(), workspace and workspace()
        d_weight, d_bias = new_weight() if new_weight else None, new_bias() if new_bias else None
        run(
            0, 0, x.data_ptr(), 0 if weight is None else weight.data_ptr(), 0,
            0 if added is None else added.data_ptr(), grad.data_ptr(), stats.data_ptr(), dx.data_ptr(),
            0 if d_weight is None else d_weight.data_ptr(), 0 if d_bias is None else d_bias.data_ptr(),
            0 if spare is None else spare.data_ptr(),
        )  # fmt: skip
        return dx, d_weight, d_bias

    def inference(x: Tensor, weight: Tensor, bias: Any, residual: Any, grad: Any, stats: Any, options: Any) -> Any:
        """`forward` with nothing to decide, since a call of one row is mostly Python."""
        out, shift = new_out(), 0 if bias is None else bias.data_ptr()
        run(0, 0, x.data_ptr(), weight.data_ptr(), shift, 0, 0, 0, out.data_ptr(), 0, 0, 0)
        return out, None, None

    simple = weight is not None and added is None and not training and workspace is None
    return g.copying_first(backward if grad is not None else inference if simple else forward, args[5])
