"""RoPE in Triton: binds a call to the kernel beside this file."""

from typing import Any

import torch
import triton

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.triton.launch import TritonLaunch
from fusetune_kernels.backends.triton.math import unit_of
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.rope.arguments import Options, Sizes, output_strides, table_strides
from fusetune_kernels.ops.rope.triton.kernel import _rope


def _strides(g: Sizes) -> dict[str, int]:
    """Those of x and the output, and what divides them. A load takes ALONG channels of a head, or ACROSS heads."""
    seq, batch, head, dim = g.strides
    # The stride of an axis of size 1 is never used, so it must not count.
    seq, batch, head = (stride * (size > 1) for size, stride in zip(g.shape, (seq, batch, head), strict=False))
    along = unit_of(seq, batch, head) if dim == 1 else 1
    across = unit_of(seq, batch, dim, g.shape[2]) if head == 1 else 1
    return {
        "x_seq": seq, "x_batch": batch, "x_head": head, "x_dim": dim,
        **dict(zip(("out_seq", "out_batch", "out_head"), g.out_strides, strict=False)),
        "X_UNIT": max(along, across), "ALONG": along, "ACROSS": across, "OUT_UNIT": unit_of(g.shape[3]),
    }  # fmt: skip


_OF_K = {
    "k_heads": "heads", "k_seq": "x_seq", "k_batch": "x_batch", "k_head": "x_head", "k_dim": "x_dim",
    "k_out_seq": "out_seq", "k_out_batch": "out_batch",
    "K_STEPS": "STEPS", "K_UNIT": "X_UNIT", "K_ALONG": "ALONG", "K_ACROSS": "ACROSS",
}  # fmt: skip


def _of_k(g: Sizes | None, params: Params) -> dict[str, int | None]:
    """The arguments that k has of its own. Without k they are None."""
    if g is None:
        return dict.fromkeys(_OF_K)
    steps = min(params["steps"], triton.cdiv(g.shape[2], params["heads"]))
    own = {**_strides(g), "heads": g.shape[2], "STEPS": steps}
    return {name: own[plain] for name, plain in _OF_K.items()}


def _copy(t: torch.Tensor, options: Options) -> torch.Tensor:
    return t.new_empty_strided(t.shape, output_strides(t.shape, options)).copy_(t)


def prepare(
    problem: Problem,
    params: Params,
    t: torch.Tensor,
    table: torch.Tensor,
    sin: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    offsets: torch.Tensor | None,
    options: Options,
    k: torch.Tensor | None = None,
) -> Launch:
    given = (t,) if k is None else (t, k)
    forms = [(tuple(x.shape), output_strides(x.shape, options)) for x in given]
    (shape, strides), k_form = forms[0], forms[-1]
    sequences = 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if t.numel() == 0 or table.numel() == 0 or (cu_seqlens is not None and sequences == 0):
        return lambda t, *rest: (_copy(t, options), _copy(rest[5], options)) if rest[5:] else _copy(t, options)
    copy_first = params["copy"]
    unusual_angles = sin is None and table.dtype != torch.float32  # PyTorch takes the cosine in the angles' own dtype
    sizes = [Sizes.of(torch.empty(x.shape, device="meta") if copy_first else x, table, options) for x in given]
    g, most_heads = sizes[0], max(each.shape[2] for each in sizes)
    seq, batch, heads, dim = g.shape
    if unusual_angles:
        table = sin = torch.empty(table.shape, device="meta")
    sin_strides = table_strides(table if sin is None else sin, options)
    pairs = triton.next_power_of_2(g.rot // 2)
    kernel = TritonLaunch(
        _rope,
        triton.cdiv(seq * batch, params["tokens"]) * triton.cdiv(most_heads, params["heads"] * params["steps"]),
        t.device,
        {
            "tokens": seq * batch, "batch": batch, "heads": heads, "positions": g.positions, "sequences": sequences,
            **_strides(g), "TABLE_UNIT": unit_of(*table_strides(table, options)[:2], *sin_strides[:2]),
            **dict(zip(("table_seq", "table_batch", "table_dim"), table_strides(table, options), strict=True)),
            **dict(zip(("sin_seq", "sin_batch", "sin_dim"), sin_strides, strict=True)),
            "DIM": dim, "ROT": g.rot, "SPAN": g.span, "BACKWARD": options.backward,
            "TOKENS": params["tokens"], "HEADS": params["heads"], "STEPS": params["steps"], "STAGES": params["stages"],
            "PAIRS": pairs, "REST": triton.next_power_of_2(max(dim - g.rot, 1)),
            **_of_k(None if k is None else sizes[1], params),
        },
        num_warps=params["warps"],
        enable_fp_fusion=False,  # a fused multiply-add would skip the rounding of the product
    )  # fmt: skip

    laid_out_alike = t.stride() == strides  # then `empty_like` does, which has no sizes to parse

    def launch(t: Any, table: Any, sin: Any, cu_seqlens: Any, offsets: Any, options: Options, k: Any = None) -> Any:
        if unusual_angles:
            table, sin = table.cos().contiguous(), table.sin().contiguous()
        out = torch.empty_like(t) if laid_out_alike else t.new_empty_strided(shape, strides)
        k_out = None if k is None else k.new_empty_strided(*k_form)
        kernel(
            t.contiguous() if copy_first else t,
            out,
            table,
            sin,
            None if cu_seqlens is None else cu_seqlens.contiguous(),
            None if offsets is None else offsets.contiguous(),
            k.contiguous() if copy_first and k is not None else k,
            k_out,
        )
        return out if k is None else (out, k_out)

    return launch
