"""RoPE on DTensors. Sequence, batch and heads stay split, with no collective, and each token keeps its position."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from fusetune_kernels.ops.rope import arguments
from fusetune_kernels.ops.rope.arguments import Options
from fusetune_kernels.sharding.pieces import (
    distributed,
    in_chunks,
    joined,
    leader,
    piece,
    placed,
    split_axis,
    summed_over,
)

Tensor = torch.Tensor


def sharded_rope(
    local_rope: Callable[..., Tensor], t: Any, table: Tensor, sin: Any, cu_seqlens: Any, offsets: Any, options: Options
) -> Tensor:
    """Every argument but `t` describes the whole tensor. `local_rope` takes plain ones."""
    t = leader("t", t, **{"freqs" if sin is None else "cos_": table}, sin_=sin, cu_seqlens=cu_seqlens, offsets=offsets)
    arguments.validate(t, table, sin, cu_seqlens, offsets, options)
    cu_seqlens, offsets = (each.full_tensor() if isinstance(each, DTensor) else each for each in (cu_seqlens, offsets))
    # Every rank checks, so that none is left waiting.
    arguments.validate_positions(t, table, sin, cu_seqlens, offsets, options)

    mesh, (seq, batch, heads, _) = t.device_mesh, arguments.AXES[options.order]
    axes = [split_axis(each, t.dim()) for each in t.placements]
    kept = [
        axis == heads or (axis in (seq, batch) and in_chunks(p)) for axis, p in zip(axes, t.placements, strict=True)
    ]
    t = placed(t, [each if keep else Replicate() for each, keep in zip(t.placements, kept, strict=True)])
    tokens, entries = (
        slice(None)
        if axis is None
        else piece(t.shape[axis], mesh, [i for i, a in enumerate(axes) if a == axis and kept[i]])
        for axis in (seq, batch)
    )

    def own_rows(given: Tensor) -> Tensor:
        whole = placed(distributed(given, mesh), [Replicate()] * mesh.ndim)
        rows, by_position = whole.to_local(grad_placements=summed_over(t.placements)), int(options.order[0] == "b")
        if cu_seqlens is not None:
            return rows
        rows = rows.transpose(0, by_position)[tokens.start :]
        return (rows if rows.shape[1] == 1 else rows[:, entries]).transpose(0, by_position)

    table, sin = own_rows(table), None if sin is None else own_rows(sin)
    if cu_seqlens is not None:  # a sequence that began on an earlier rank goes on from where it was
        before = (tokens.start - cu_seqlens[:-1]).clamp(min=0)
        offsets = before if offsets is None else before + offsets
        cu_seqlens = (cu_seqlens - tokens.start).clamp(0, tokens.stop - tokens.start)
    elif offsets is not None:
        offsets = offsets[entries]
    out = local_rope(t.to_local(), table, sin, cu_seqlens, offsets, options)
    return joined(out, t, arguments.output_strides(t.shape, options))
