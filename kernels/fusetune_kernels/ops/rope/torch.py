"""The `torch` candidate. The usual call does no more than a model's own code would, since it is the baseline."""

from typing import Any

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels._torch_compat import is_view
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.rope import reference
from fusetune_kernels.ops.rope.arguments import output_strides


def prepare(problem: Problem, params: Params, t: torch.Tensor, table: torch.Tensor, *rest: Any) -> Launch:
    _, cu_seqlens, offsets, options, *keys = rest
    if keys:
        first, second = (prepare(problem, params, each, table, *rest[:4]) for each in (t, *keys))
        return lambda *args: (first(*args[:6]), second(args[6], *args[1:6]))
    shape, strides, dtype = t.shape, output_strides(t.shape, options), t.dtype
    usual = options.order == "sbhd" and cu_seqlens is None and offsets is None and table.numel() > 0
    spare = usual and table.shape[0] > shape[0]

    def launch(t: Any, table: Any, sin: Any, *rest: Any) -> torch.Tensor:
        if usual and not torch.is_autocast_enabled("cpu"):
            if spare:
                table, sin = table[: shape[0]], None if sin is None else sin[: shape[0]]
            cos, sin = (table.cos(), table.sin()) if sin is None else (table, sin)
            y = reference.rotate(t, cos.to(dtype), sin.to(dtype), options)
        else:
            y = reference.rope(t, table, sin, *rest)
        if y.stride() == strides and not is_view(y):
            return y
        if all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, strides, y.stride(), strict=True)):
            return y.as_strided(shape, strides).detach()
        return y.new_empty_strided(shape, strides).copy_(y)

    return launch
