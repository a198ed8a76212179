"""RoPE in plain PyTorch. It defines the result, rounding included."""

from typing import Any

import torch

from fusetune_kernels.ops.rope.arguments import AXES, Options, table_view


def _turn(x: torch.Tensor, span: int) -> torch.Tensor:
    """Each pair (a, b) of channels `span` apart becomes (-b, a)."""
    if 2 * span == x.shape[-1]:
        a, b = x.chunk(2, -1)
        return torch.cat((-b, a), -1)
    a, b = x.unflatten(-1, (x.shape[-1] // (2 * span), 2, span)).unbind(-2)
    return torch.stack((-b, a), -2).flatten(-3)


def rotate(t: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, options: Options) -> torch.Tensor:
    rot = cos.shape[-1]
    x, span = t if rot == t.shape[-1] else t[..., :rot], options.span(rot)
    y = x * cos - _turn(x * sin, span) if options.backward else x * cos + _turn(x, span) * sin
    return y if x is t else torch.cat((y, t[..., rot:]), -1)


def rope(
    t: torch.Tensor,
    table: torch.Tensor,
    sin: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    offsets: torch.Tensor | None,
    options: Options,
    k: torch.Tensor | None = None,
) -> Any:
    """The result in the output's layout. It is differentiable in every argument, and never waits for a GPU."""
    if k is not None:
        return tuple([rope(each, table, sin, cu_seqlens, offsets, options) for each in (t, k)])
    axes = [axis for axis in AXES[options.order] if axis is not None]
    x = t.unsqueeze(1) if options.order == "thd" else t.permute(axes)
    tables = [table_view(each, options) for each in (table, sin) if each is not None]
    if tables[0].numel() == 0 or (cu_seqlens is not None and cu_seqlens.shape[0] < 2):
        y = x.clone()
    else:
        tables, inside = _rows(tables, x, cu_seqlens, offsets)
        cos, sin = tables if len(tables) == 2 else (tables[0].cos(), tables[0].sin())
        with torch.autocast("cpu", enabled=False):  # CPU autocast would make `cat` refuse the other half dtype
            y = rotate(x, cos.to(t.dtype), sin.to(t.dtype), options)
        y = y if inside is None else torch.where(inside, y, x)
    y = y.transpose(0, 1).contiguous().transpose(0, 1) if options.batch_first else y.contiguous()
    return y.squeeze(1) if options.order == "thd" else y.permute([axes.index(axis) for axis in range(4)])


def _rows(
    tables: list[torch.Tensor], x: torch.Tensor, cu_seqlens: torch.Tensor | None, offsets: torch.Tensor | None
) -> tuple[list[torch.Tensor], torch.Tensor | None]:
    """Each token's row of the tables, and which tokens belong to a sequence (None for all)."""
    if cu_seqlens is None and offsets is None:
        return [each[: x.shape[0]] for each in tables], None
    position, inside = torch.arange(x.shape[0], device=x.device)[:, None], None
    if cu_seqlens is not None:
        ends = cu_seqlens.long().contiguous()
        inside = ((position >= ends[0]) & (position < ends[-1]))[..., None, None]
        sequence = (torch.searchsorted(ends, position, right=True) - 1).clamp(0, ends.shape[0] - 2)
        position = position - ends[sequence]
        offsets = None if offsets is None else offsets[sequence]
    position = (position if offsets is None else position + offsets).clamp(0, tables[0].shape[0] - 1)
    entry = torch.arange(tables[0].shape[1], device=x.device)
    return [each[position, entry] for each in tables], inside
