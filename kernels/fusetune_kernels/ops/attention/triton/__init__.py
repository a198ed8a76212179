"""Attention in Triton: binds a call to the kernels beside this file."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.triton.descriptors import Blocks, DescriptorLaunch
from fusetune_kernels.backends.triton.launch import TritonLaunch
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.attention.arguments import Options, Sizes, named_strides
from fusetune_kernels.ops.attention.spaces import ADDED, padded
from fusetune_kernels.ops.attention.triton.backward import attention_dk_dv, attention_dq
from fusetune_kernels.ops.attention.triton.forward import attention_forward, attention_merge
from fusetune_kernels.ops.attention.triton.tiles import STEPS
from fusetune_kernels.runtime.devices import tf32_allowed

Tensor = torch.Tensor
Bind = Callable[..., Callable[..., None]]

_KV, _Q = ("k", "v"), ("q", "dout")


def _strides(tensors: dict[str, Tensor]) -> dict[str, int]:
    """Strides as the kernels take them: see STEPS. That of an axis of size 1 is never used, so it must not count."""
    sizes = (size for t in tensors.values() for size in t.shape)
    strides = {
        name: stride * (size > 1 or name not in STEPS)
        for (name, stride), size in zip(named_strides(**tensors).items(), sizes, strict=True)
    }
    unit = math.gcd(8, *(stride for name, stride in strides.items() if name in STEPS))
    return {name: stride // unit if name in STEPS else stride for name, stride in strides.items()} | {"UNIT": unit}


def _views(tensors: dict[str, Tensor], params: Params, gaps: bool) -> dict[str, Blocks]:
    """The tensors that a loop may read through descriptors, which cannot zero the rows of padding or packing."""
    if params["loads"] == "pointers" or any(t.shape[3] > params["channels"] for t in tensors.values()):
        return {}
    steps = {"k": params["step"], "v": params["step"]}
    if "dout" in tensors and not gaps:
        steps |= {"q": params["kv_step"], "dout": params["kv_step"]}
    views = {}
    for name, step in steps.items():
        t = tensors[name].detach().transpose(1, 2)
        views[name] = Blocks(name, t.dtype, t.shape, t.stride(), (1, 1, step, padded(t.shape[3], params["channels"])))
    return views


def prepare(problem: Problem, params: Params, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Launch:
    params = ADDED | dict(params)
    g, (q_ends, _, key_mask, options, *results), device = Sizes.of(q, v), rest, q.device
    tensors = {"q": q, "k": k, "v": v} | ({"dout": results[2]} if results else {})
    copied = {name: params["copy"] and t.stride(3) != 1 for name, t in tensors.items()}
    as_read = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") if copied[n] else t for n, t in tensors.items()}
    sequences = 0 if q_ends is None else q_ends.shape[0] - 1
    window, masked = options.binding_window(g.queries, g.keys), key_mask is not None
    shared = {
        **g._asdict(), **_strides(as_read), "sequences": sequences, "scale": float(options.factor(g.dim)),
        "GROUP": g.group, "DIM": g.dim, "VALUE_DIM": g.value_dim, "CAUSAL": problem["causal"], "TILE": params["tile"],
        "BLOCK": padded(g.dim, params["channels"]), "VALUE_BLOCK": padded(g.value_dim, params["channels"]),
        "PEEL": params["peel"], "NEGATIVE": options.factor(g.dim) < 0, "window": window, "WINDOWED": window > 0,
        "INTERLEAVE": params["interleave"],
    }  # fmt: skip
    chunks = triton.cdiv(g.dim, shared["BLOCK"]), triton.cdiv(g.value_dim, shared["VALUE_BLOCK"])
    views = _views(as_read, params, masked or q_ends is not None)
    # Only a loop that is not pipelined can skip a step, and only pointers can stop at the end of a packed sequence.
    peel = params["peel"] or masked or (bool(views) and q_ends is not None)
    shared["SPECIALISE"] = params["loads"] == "specialised" and not peel  # a second loop would abort the compiler

    @cache
    def with_products(precision: str) -> Launch:
        def bind(kernel: Any, rows: int, copies: int, looped: tuple[str, str], **own: Any) -> Callable[..., None]:
            """`copies` programs for each tile of `rows` of each head of k and v. Their loop reads `looped`."""
            tiles = rows // params["tile"] + sequences + 1 if sequences else triton.cdiv(rows, params["tile"])
            values = shared | own | {"tiles": tiles, "MATH": precision}
            fixed = {name: values[name] for name in kernel.arg_names if name in values}
            programs = g.batch * g.kv_heads * tiles * copies
            options = {"num_warps": params["warps"], "num_stages": params["stages"]}
            if looped[0] in views:
                return DescriptorLaunch(kernel, programs, device, fixed, [views[name] for name in looped], **options)
            return TritonLaunch(kernel, programs, device, fixed | {f"{n}_blocks": None for n in looped}, **options)

        return (
            _backward(g, params, chunks, bind, peel)
            if problem.pass_ == "backward"
            else _forward(g, params, chunks, bind, peel, device)
        )

    exact, follows_torch = "tf32x3" if params.get("tensor_cores") else "ieee", "tensor_cores" in params
    if not (follows_torch or sequences or any(copied.values()) or (masked and not key_mask.is_contiguous())):
        return with_products(exact)
    copy_q, copy_k, copy_v, copy_dout = (copied.get(name) for name in ("q", "k", "v", "dout"))

    def launch(
        q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, key_mask: Any, options: Options, *results: Any
    ) -> Any:
        q, k, v = q.contiguous() if copy_q else q, k.contiguous() if copy_k else k, v.contiguous() if copy_v else v
        if copy_dout:
            results = (*results[:2], results[2].contiguous(), results[3])
        if sequences:
            q_ends, k_ends = q_ends.contiguous(), k_ends.contiguous()
        if masked:
            key_mask = key_mask.contiguous()
        relaxed = follows_torch and tf32_allowed()
        return with_products("tf32" if relaxed else exact)(q, k, v, q_ends, k_ends, key_mask, options, *results)

    return launch


def _forward(g: Sizes, params: Params, chunks: tuple[int, int], bind: Bind, peel: bool, device: torch.device) -> Launch:
    splits, out_shape, lse_shape = params["splits"], g.out_shape, g.lse_shape
    attend = bind(
        attention_forward, g.queries * g.group, chunks[1] * splits, _KV, splits=splits, STEP=params["step"], PEEL=peel
    )
    rows, channels = math.prod(lse_shape), triton.next_power_of_2(g.value_dim)
    sizes = {"rows": rows, "queries": g.queries, "heads": g.heads, "splits": splits}
    merge = TritonLaunch(
        attention_merge,
        rows * (splits > 1),
        device,
        sizes | {"VALUE_DIM": g.value_dim, "VALUE_BLOCK": channels},
        num_warps=max(channels // 256, 1),
    )

    def launch(
        q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, key_mask: Any, options: Options
    ) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty(out_shape), q.new_empty(lse_shape, dtype=torch.float32)
        if splits == 1:
            attend(q, k, v, q_ends, k_ends, key_mask, out, lse)
        else:
            parts, part_lse = lse.new_empty((splits, *out_shape)), lse.new_empty((splits, *lse_shape))
            attend(q, k, v, q_ends, k_ends, key_mask, parts, part_lse)
            merge(parts, part_lse, out, lse)
        return out, lse

    return launch


def _backward(g: Sizes, params: Params, chunks: tuple[int, int], bind: Bind, peel: bool) -> Launch:
    splits, most = params["splits"], max(chunks)
    for_dq = bind(attention_dq, g.queries * g.group, chunks[0], _KV, STEP=params["step"], PEEL=peel)
    for_dk_dv = bind(attention_dk_dv, g.keys, most * splits, _Q, STEP=params["kv_step"], CHUNKS=most, SPLITS=splits)

    def launch(
        q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, key_mask: Any, options: Options, *results: Any
    ) -> Any:
        out, lse, dout, dlse = results
        dq, delta = q.new_empty(q.shape), lse.new_empty(lse.shape)
        given = q, k, v, q_ends, k_ends, key_mask, lse.contiguous(), dout, delta
        dk, dv = (t.new_empty(t.shape) if splits == 1 else lse.new_empty((splits, *t.shape)) for t in (k, v))
        for_dq(*given, out.contiguous(), None if dlse is None else dlse.contiguous(), dq)
        for_dk_dv(*given, dk, dv)
        return (dq, dk, dv) if splits == 1 else (dq, dk.sum(0).to(k.dtype), dv.sum(0).to(v.dtype))

    return launch
