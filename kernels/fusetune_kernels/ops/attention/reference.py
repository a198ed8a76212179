"""Attention in plain PyTorch, a block of scores at a time. It defines the result, and is the `math` backend.

Half-precision inputs are widened to fp32 and the results rounded once, as PyTorch's own math backend does. Both passes
are differentiable, and neither waits for a GPU.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch

from fusetune_kernels.ops.attention.arguments import Options, Sizes, wide_dtype
from fusetune_kernels.ops.attention.visibility import blind_queries, key_ranges, without
from fusetune_kernels.runtime.tensors import is_readable

Tensor = torch.Tensor

_CPU_BLOCK = 256, 1 << 20  # rows of one head, and scores in all
_GPU_BLOCK = 2048, 1 << 26


def _fold(t: Tensor, g: Sizes) -> Tensor:
    """(batch, seq, heads, dim) as (batch × kv heads, rows, dim), widened. A row is a token and a head of its group."""
    group = t.shape[2] // g.kv_heads
    grouped = t.reshape(*t.shape[:2], g.kv_heads, group, t.shape[3]).transpose(1, 2)
    wide = grouped.to(wide_dtype(t.dtype), memory_format=torch.contiguous_format)
    return wide.reshape(g.batch * g.kv_heads, t.shape[1] * group, t.shape[3])


def _unfold(t: Tensor, g: Sizes, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    grouped = t.reshape(g.batch, g.kv_heads, shape[1], shape[2] // g.kv_heads, shape[3]).transpose(1, 2)
    return grouped.to(dtype, memory_format=torch.contiguous_format).reshape(shape).contiguous()


def _per_row(t: Tensor, g: Sizes) -> Tensor:
    """(batch, heads, seq), folded."""
    return _fold(t.transpose(1, 2).unsqueeze(3), g)


def _unpadded(
    q: Tensor, k: Tensor, v: Tensor, q_ends: Tensor | None, k_ends: Tensor | None, key_mask: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The inputs with zeros for padded keys and for queries that see no key, and those keys for each folded head."""
    g, padding = Sizes.of(q, v), ~key_mask
    blind = blind_queries(*key_ranges(g, q_ends, k_ends, options, q.device), key_mask)
    return without(q, blind), without(k, padding), without(v, padding), padding.repeat_interleave(g.kv_heads, 0)


def _blocks(
    g: Sizes, q_ends: Tensor | None, k_ends: Tensor | None, options: Options, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor | None, list[slice]]]:
    """Each block's rows and keys, which of those scores are hidden, and the heads to take at a time.

    Where `cu_seqlens` can be read, a block lies within one sequence, and has no keys if its queries see none.
    """
    rows, scores = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    step = max(rows // g.group, 1)
    window, shift = options.binding_window(g.queries, g.keys), g.keys - g.queries
    visible = key_ranges(g, q_ends, k_ends, options, device) if q_ends is not None or window else None
    readable = is_readable(q_ends, k_ends)
    edges = [0, *q_ends.tolist(), g.queries] if q_ends is not None and readable else [0, g.queries]
    for start, stop in ((at, min(at + step, to)) for since, to in pairwise(edges) for at in range(since, to, step)):
        low, high, hidden = 0, g.keys, None
        if visible is not None:
            first, end = (each[start:stop, None] for each in visible)
            if q_ends is None:
                low = max(start + shift + 1 - window, 0)
                high = max(min(stop + shift + (0 if options.causal else window - 1), g.keys), low)
            elif readable:
                low = min(int(first.min()), g.keys)
                high = max(int(end.max()), low)
            key = torch.arange(low, high, device=device)
            hidden = (key < first) | (key >= end)
        elif options.causal and g.queries > 1:
            high = max(stop + shift, 1)
            hidden = torch.arange(high, device=device) > torch.arange(start, stop, device=device)[:, None] + shift
        if hidden is not None and g.group > 1:
            hidden = hidden.repeat_interleave(g.group, 0)
        together = max(scores // ((stop - start) * g.group * max(high - low, 1)), 1)
        heads = [slice(at, at + together) for at in range(0, g.batch * g.kv_heads, together)]
        yield slice(start * g.group, stop * g.group), slice(low, high), hidden, heads


def _block(heads: slice, rows: slice, t: Tensor) -> Tensor:
    """`t[heads, rows]`, by operators that autograd's batched gradients support."""
    for axis, part in enumerate((heads, rows)):
        start, stop, _ = part.indices(t.shape[axis])
        t = t.narrow(axis, start, stop - start)
    return t


def _scores(q: Tensor, k: Tensor, scale: float, hidden: Tensor | None, padding: Tensor | None) -> Tensor:
    scores = (q @ k.mT).mul_(scale)
    if padding is not None:
        scores.masked_fill_(padding.unsqueeze(1), -math.inf)
    return scores if hidden is None else scores.masked_fill_(hidden, -math.inf)


def _product(weights: Tensor, x: Tensor, apart: Tensor | None) -> Tensor:
    """`weights @ x`. The weights that are `apart` count as 0, even against a NaN: they join two sequences."""
    if apart is None:
        return weights @ x
    bad = ~x.isfinite().all(-1, keepdim=True)
    reached = (~apart).to(x.dtype) @ bad.to(x.dtype) > 0
    return (weights.masked_fill(apart, 0) @ x.masked_fill(bad, 0)).masked_fill(reached, math.nan)


def _exactly(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_ends: Tensor | None,
    k_ends: Tensor | None,
    key_mask: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """A query that sees no key gives zeros, and an `lse` of -inf."""
    g = Sizes.of(q, v)
    if 0 in (*g.lse_shape, g.keys):
        nothing = q[:0].sum() + k[:0].sum() + v[:0].sum()  # zero, and part of the graph
        return q.new_zeros(g.out_shape) + nothing, q.new_full(g.lse_shape, -math.inf, dtype=wide_dtype(q.dtype))
    padding = None
    if key_mask is not None:
        q, k, v, padding = _unpadded(q, k, v, q_ends, k_ends, key_mask, options)
    queries, keys, values, outs, lses = _fold(q, g), _fold(k, g), _fold(v, g), [], []
    mixed = q_ends is not None and not is_readable(q_ends, k_ends)  # a block may hold several sequences

    def attend(heads: slice, rows: slice, seen: slice, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        padded = None if padding is None else padding[heads, seen]
        scores = _scores(queries[heads, rows], keys[heads, seen], options.factor(g.dim), hidden, padded)
        if seen.start == seen.stop:
            return scores @ values[heads, seen], scores.sum(-1, keepdim=True) - math.inf
        top = scores.detach().amax(-1, keepdim=True)
        empty = top == -math.inf
        weights = (scores - top.masked_fill(empty, 0)).exp_()
        total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
        return _product(weights, values[heads, seen], hidden if mixed else None) / total, top + total.log()

    with _exactly(q.device):
        for rows, seen, hidden, chunks in _blocks(g, q_ends, k_ends, options, q.device):
            parts = [attend(heads, rows, seen, hidden) for heads in chunks]
            outs.append(torch.cat([part[0] for part in parts]))
            lses.append(torch.cat([part[1] for part in parts]))
        out, lse = torch.cat(outs, 1), torch.cat(lses, 1)
    lse = _unfold(lse, g, (g.batch, g.queries, g.heads, 1), lse.dtype)
    return _unfold(out, g, g.out_shape, q.dtype), lse.squeeze(3).transpose(1, 2).contiguous()


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_ends: Tensor | None,
    k_ends: Tensor | None,
    key_mask: Tensor | None,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    g = Sizes.of(q, v)
    if 0 in (*g.lse_shape, g.keys):
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    padding = None
    if key_mask is not None:
        q, k, v, padding = _unpadded(q, k, v, q_ends, k_ends, key_mask, options)
    queries, keys, values, grads, lse = _fold(q, g), _fold(k, g), _fold(v, g), _fold(dout, g), _per_row(lse, g)
    delta = (grads * _fold(out, g)).sum(-1, keepdim=True) - (0 if dlse is None else _per_row(dlse, g))
    empty, scale = lse == -math.inf, options.factor(g.dim)
    lse, delta = lse.masked_fill(empty, 0), delta.masked_fill(empty, 0)
    dq, dk, dv = (delta.new_zeros(each.shape) for each in (queries, keys, values))
    mixed = q_ends is not None and not is_readable(q_ends, k_ends)
    with _exactly(q.device):
        for rows, seen, hidden, chunks in _blocks(g, q_ends, k_ends, options, q.device):
            by_row, by_key = (hidden, hidden.T) if mixed and hidden is not None else (None, None)
            for heads in chunks:
                here, there = partial(_block, heads, rows), partial(_block, heads, seen)
                padded = None if padding is None else there(padding)
                weights = (_scores(here(queries), there(keys), scale, hidden, padded) - here(lse)).exp_()
                slopes = weights * (here(grads) @ there(values).mT - here(delta))
                here(dq).copy_(_product(slopes, there(keys), by_row))
                there(dk).add_(_product(slopes.mT, here(queries), by_key))
                there(dv).add_(_product(weights.mT, here(grads), by_key))
    if padding is not None:
        dk, dv = (each.masked_fill(padding.unsqueeze(2), 0) for each in (dk, dv))
    return (
        _unfold(dq * scale, g, q.shape, q.dtype),
        _unfold(dk * scale, g, k.shape, k.dtype),
        _unfold(dv, g, v.shape, v.dtype),
    )
