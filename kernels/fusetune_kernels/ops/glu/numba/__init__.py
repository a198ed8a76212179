"""The gated activations on the CPU, in Numba. Threads take chunks of the output in turn, whatever its rows."""

from functools import cache
from typing import Any

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.numba.pointers import copy_one, item_bytes, pointer, scratch
from fusetune_kernels.backends.numba.simd import fence, load, prefetch, put, put_result, rounded_result, width, zeros
from fusetune_kernels.backends.numba.threads import Frame, Task, inline, next_item
from fusetune_kernels.backends.pages import allocator
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.glu.arguments import ACTIVATIONS, INPUTS, Rows, output_strides
from fusetune_kernels.ops.glu.numba.activations import compute, look_up, look_up_both, table

Tensor = torch.Tensor

_RUN = 2048  # elements of a strided input that are gathered at once
_STAGE = 4 * _RUN  # bytes for them
_AHEAD = 1024  # bytes of each input to prefetch

_STRIDES = " ".join(f"{name}_{axis}" for name in INPUTS for axis in ("outer", "inner", "column"))
_FRAME = Frame("gate up grad out d_up", f"elements inner width {_STRIDES} table chunk run ahead streaming")


@inline
def _adjacent(source: Any, step: int, count: int, stage: Any) -> Any:
    if step == 1:
        return source
    for i in range(count):
        copy_one(stage + i, source + i * step)
    return stage


@inline
def _steps(tensors: Any, settings: Any, i: int, end: int, like: Any) -> int:
    (gate, up, grad, out, d_up), (start, ahead, streaming, kind, backward) = tensors, settings
    while i + width(like) <= end:
        if ahead:
            prefetch(gate + (i + ahead))
            prefetch(up + (i + ahead))
            if backward:
                prefetch(grad + (i + ahead))
        if item_bytes(gate) == 4:
            value, slope = compute(load(gate + i, like), kind)
        elif backward:
            value, slope = look_up_both(start, gate + i, like)
        else:
            value, slope = look_up(start, gate + i, like), like
        if backward:
            incoming = load(grad + i, like)
            put(out + i, rounded_result(incoming * load(up + i, like), out) * slope, streaming)
            put_result(d_up + i, incoming * value, streaming)
        else:
            put_result(out + i, value * load(up + i, like), streaming)
        i += width(like)
    return i


@cache
def _task(dtype: str, kind: int, backward: bool) -> Task:
    def work(f: Any) -> None:
        gates, ups = pointer(scratch(_STAGE), dtype), pointer(scratch(_STAGE), dtype)
        grads, settings = pointer(scratch(_STAGE), dtype), (f.table, f.ahead, f.streaming != 0, kind, backward)
        while True:
            at = next_item(f) * f.chunk
            if at >= f.elements:
                break
            end = min(at + f.chunk, f.elements)
            while at < end:
                row, column = divmod(at, f.width)
                outer, inner = divmod(row, f.inner)
                count = min(end - at, f.width - column, f.run)
                gate = pointer(f.gate, dtype) + (outer * f.gate_outer + inner * f.gate_inner + column * f.gate_column)
                up = pointer(f.up, dtype) + (outer * f.up_outer + inner * f.up_inner + column * f.up_column)
                grad = pointer(f.grad, dtype) + (outer * f.grad_outer + inner * f.grad_inner + column * f.grad_column)
                tensors = (
                    _adjacent(gate, f.gate_column, count, gates),
                    _adjacent(up, f.up_column, count, ups),
                    _adjacent(grad, f.grad_column, count, grads) if backward else grad,
                    pointer(f.out, dtype) + at,
                    pointer(f.d_up, dtype) + at,
                )
                _steps(tensors, settings, _steps(tensors, settings, 0, count, zeros(16)), count, zeros(1))
                at += count
        if f.streaming:
            fence()

    return _FRAME.compile(work)


def prepare(problem: Problem, params: Params, gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Launch:
    g, backward = Rows.of(gate, up, grad, params["copy"], longest=True), grad is not None
    empty = allocator(gate.shape, output_strides(gate.shape), gate.dtype, params["huge_pages"])
    computed, gathered = problem.dtype == "fp32", any(g.strides[f"{name}_column"] != 1 for name in INPUTS)
    entries = None if computed else table(activation, gate.dtype, backward)
    run = _task(problem.dtype, ACTIVATIONS.index(activation) if computed else 0, backward).bind(
        params["threads"], **g.strides,
        elements=gate.numel(), inner=g.inner, width=g.width, table=0 if entries is None else entries.ctypes.data,
        chunk=params["chunk"], run=_RUN if gathered else g.width,
        ahead=_AHEAD // gate.itemsize * params["prefetch"], streaming=params["streaming"],
    )  # fmt: skip

    def launch(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Any:
        out = empty()
        if grad is None:
            run(gate.data_ptr(), up.data_ptr(), 0, out.data_ptr(), 0)
            return out
        d_up = empty()
        run(gate.data_ptr(), up.data_ptr(), grad.data_ptr(), out.data_ptr(), d_up.data_ptr())
        return out, d_up

    launch.entries = entries  # type: ignore[attr-defined]  # the task has only its address
    return g.copying_first(launch)
