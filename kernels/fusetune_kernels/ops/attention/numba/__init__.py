"""Attention on the CPU, in Numba: binds a call to one of the three kernels beside this file."""

from collections.abc import Callable
from typing import Any

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.layouts import dense_strides
from fusetune_kernels.backends.numba.target import FAST_BF16_DOTS
from fusetune_kernels.backends.pages import allocator
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.attention.arguments import Options, Sizes, named_strides
from fusetune_kernels.ops.attention.numba import backward, decode, forward, pairs
from fusetune_kernels.ops.attention.numba.tiles import KINDS, LANES

Tensor = torch.Tensor


def _empty(shape: tuple[int, ...], dtype: torch.dtype, params: Params) -> Callable[[], Tensor]:
    return allocator(shape, dense_strides(shape, range(len(shape))), dtype, params.get("huge_pages", False))


def _workspace(floats: int, params: Params) -> Callable[[], Tensor]:
    return _empty((floats + LANES,), torch.float32, params)  # with room to align it


def _row(count: int) -> int:
    """An odd number of cache lines, so that the rows of a block spread over the whole cache."""
    return (count + LANES - 1) & -LANES | LANES


def _dense(t: Tensor) -> Tensor:
    return torch.empty(t.shape, device="meta")


def prepare(problem: Problem, params: Params, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Launch:
    g, (q_ends, _, key_mask, options, *results) = Sizes.of(q, v), rest
    decoding = "heads" in params
    gather = (decoding or params["copy"]) and (k.stride(3) != 1 or v.stride(3) != 1)
    fields = {
        **g._asdict(),
        **named_strides(q=q, k=_dense(k) if gather else k, v=_dense(v) if gather else v),
        "kind": KINDS[problem.dtype],
        "group": g.group,
        "causal": options.causal,
        "window": options.binding_window(g.queries, g.keys),
        "scale": options.factor(g.dim),
        "sequences": 0 if q_ends is None else q_ends.shape[0] - 1,
        "block": params["keys"],
        "dim_row": _row(g.dim),
        "value_row": _row(g.value_dim),
        **(named_strides(dout=results[2]) if results else {}),
    }
    adjacent = all(fields[f"{name}_dim"] == 1 for name in ("q", "k", *(("v", "dout") if results else ())))
    whole = g.dim % pairs.CHANNELS == g.value_dim % pairs.CHANNELS == 0
    fields["dots"] = FAST_BF16_DOTS and problem.dtype == "bf16" and adjacent and whole
    if results:
        launch = _backward(g, q.dtype, params, fields)
    else:
        run, floats = _decode(g, problem.dtype, params, fields) if decoding else _tiled(g, params, fields)
        launch = _forward(g, q.dtype, params, run, floats)
    if not gather and q_ends is None and (key_mask is None or key_mask.is_contiguous()):
        return launch

    def converted(q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, key_mask: Any, *rest: Any) -> Any:
        if gather:
            k, v = k.contiguous(), v.contiguous()
        if q_ends is not None:
            q_ends, k_ends = q_ends.long().contiguous(), k_ends.long().contiguous()
        return launch(q, k, v, q_ends, k_ends, None if key_mask is None else key_mask.contiguous(), *rest)

    return converted


def _tiled(g: Sizes, params: Params, fields: dict[str, Any]) -> tuple[Callable[..., None], int]:
    tile, rows = params["rows"], g.queries * g.group
    tiles = rows // tile + fields["sequences"] + 1 if fields["sequences"] else -(-rows // tile)
    space = forward.thread_space(fields["dim_row"], fields["value_row"], tile, params["keys"])
    run = forward.task().bind(params["threads"], **fields, tile=tile, tiles=tiles, thread_space=space)
    return run, params["threads"] * space


def _decode(g: Sizes, dtype: str, params: Params, fields: dict[str, Any]) -> tuple[Callable[..., None], int]:
    (rows, state), splits = decode.states(g.queries * g.group, g.dim, g.value_dim), params["splits"]
    task = decode.task(dtype)
    run = task.bind(params["threads"], **fields, rows=rows, state=state, together=params["heads"], splits=splits)
    return run, splits * g.batch * g.kv_heads * rows * state


def _forward(g: Sizes, dtype: torch.dtype, params: Params, run: Callable[..., None], floats: int) -> Launch:
    new_out, new_lse = _empty(g.out_shape, dtype, params), _empty(g.lse_shape, torch.float32, params)
    new_space = _workspace(floats, params)

    def launch(
        q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, key_mask: Any, options: Options
    ) -> tuple[Tensor, Tensor]:
        out, lse, space = new_out(), new_lse(), new_space()
        ends = (0, 0) if q_ends is None else (q_ends.data_ptr(), k_ends.data_ptr())
        mask = 0 if key_mask is None else key_mask.data_ptr()
        run(0, q.data_ptr(), k.data_ptr(), v.data_ptr(), *ends, mask, out.data_ptr(), lse.data_ptr(), space.data_ptr())
        return out, lse

    return launch


def _backward(g: Sizes, dtype: torch.dtype, params: Params, fields: dict[str, Any]) -> Launch:
    splits, widths = params["splits"], (fields["dim_row"], fields["value_row"])
    tile_space = backward.tile_space(*widths, params["rows"], params["keys"])
    space = tile_space + backward.sums_space(*widths, g.keys)
    run = backward.task().bind(
        params["threads"], **fields, tile=params["rows"], splits=splits, tile_space=tile_space, thread_space=space,
        sums_kind=fields["kind"] if splits == 1 else KINDS["fp32"],
    )  # fmt: skip
    parts, sums_dtype = ((), dtype) if splits == 1 else ((splits,), torch.float32)
    makers = (
        _empty((g.batch, g.queries, g.heads, g.dim), dtype, params),
        _empty((*parts, g.batch, g.keys, g.kv_heads, g.dim), sums_dtype, params),
        _empty((*parts, g.batch, g.keys, g.kv_heads, g.value_dim), sums_dtype, params),
        _workspace(params["threads"] * space, params),
    )

    def launch(
        q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, key_mask: Any, options: Options, *results: Any
    ) -> Any:
        out, lse, dout, dlse = results
        dq, dk, dv, space = (make() for make in makers)
        given = out.contiguous(), lse.contiguous(), dout, None if dlse is None else dlse.contiguous()
        tensors = q, k, v, q_ends, k_ends, key_mask, *given, dq, dk, dv, space
        run(0, *(0 if t is None else t.data_ptr() for t in tensors))
        return (dq, dk, dv) if splits == 1 else (dq, dk.sum(0).to(dtype), dv.sum(0).to(dtype))

    return launch
