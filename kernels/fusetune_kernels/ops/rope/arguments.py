"""Validates a RoPE call and restates it in one order, (seq, batch, heads, dim), for every implementation.

All implementations take `(t, table, sin, cu_seqlens, offsets, options)`. `table` holds angles if `sin` is None, and
cosines otherwise. A seventh argument, `k`, is rotated as `t` is, in the same launch, and the result is then a pair.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.backends.layouts import dense_strides
from fusetune_kernels.runtime.tensors import is_readable

# Where seq, batch, heads and dim are among a tensor's axes. "thd" is packed, and has no batch axis.
AXES = {"sbhd": (0, 1, 2, 3), "bhsd": (2, 0, 1, 3), "bshd": (1, 0, 2, 3), "thd": (0, None, 1, 2)}
_NAMES = {"s": "seq", "b": "batch", "h": "heads", "d": "dim", "t": "tokens"}


class Options(NamedTuple):
    """What a call is, apart from its tensors."""

    order: str  # a key of AXES. Tables are (seq, batch, 1, rot), but (batch, seq, rot) when batch comes first
    pairs: str  # "half": channel i with i + rot/2; "interleaved": with its neighbour; "2d": "half" in each half
    batch_first: bool  # whether the output is stored as (batch, seq, heads, dim)
    backward: bool = False

    def span(self, rot: int) -> int:
        """How far apart the two channels of a pair are."""
        return {"half": rot // 2, "interleaved": 1, "2d": rot // 4}[self.pairs]


def _canonical(values: tuple[int, ...], order: str, missing: int) -> tuple[int, ...]:
    return tuple(missing if axis is None else values[axis] for axis in AXES[order])


def output_strides(shape: tuple[int, ...], options: Options) -> tuple[int, ...]:
    seq, batch, heads, dim = AXES[options.order]
    order = (batch, seq, heads, dim) if options.batch_first else (seq, batch, heads, dim)
    return dense_strides(shape, [axis for axis in order if axis is not None])


def table_view(table: torch.Tensor, options: Options) -> torch.Tensor:
    """A table as (positions, 1 or batch, 1, rot)."""
    return table.transpose(0, 1).unsqueeze(2) if options.order[0] == "b" else table


@dataclass(frozen=True)
class Sizes:
    """Sizes, and strides in elements, in the order (seq, batch, heads, dim)."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    out_strides: tuple[int, ...]
    positions: int
    rot: int
    span: int

    @classmethod
    def of(cls, t: torch.Tensor, table: torch.Tensor, options: Options) -> "Sizes":
        positions, *_, rot = table_view(table, options).shape
        shape, out = (
            _canonical(t.shape, options.order, 1),
            _canonical(output_strides(t.shape, options), options.order, 0),
        )
        return cls(shape, _canonical(t.stride(), options.order, 0), out, positions, rot, options.span(rot))


def table_strides(table: torch.Tensor, options: Options) -> tuple[int, int, int]:
    """Steps between positions, batch entries (0 if they share the table) and channels."""
    view = table_view(table, options)
    return view.stride(0), view.stride(1) if view.shape[1] > 1 else 0, view.stride(3)


def is_pair(t: torch.Tensor, k: torch.Tensor, order: str) -> bool:
    """Whether one launch can rotate both."""
    ours, theirs, (seq, batch, heads, dim) = t.shape, k.shape, AXES[order]
    return (
        len(ours) == len(theirs) == len(order)
        and ours[seq] == theirs[seq]
        and ours[dim] == theirs[dim]
        and (batch is None or ours[batch] == theirs[batch])
        and ours[heads] > 0
        and theirs[heads] > 0
        and t.dtype == k.dtype
        and (k.is_cpu if t.is_cpu else t.device == k.device)
    )


def validate(
    t: torch.Tensor,
    table: torch.Tensor,
    sin: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    offsets: torch.Tensor | None,
    options: Options,
    k: torch.Tensor | None = None,
) -> None:
    """Checks everything but tensor values."""
    name = "freqs" if sin is None else "cos_"
    if t.dim() != len(options.order):
        raise InputError(f"t must be ({', '.join(map(_NAMES.__getitem__, options.order))}), not {tuple(t.shape)}")
    for label, tensor in (("t", t), (name, table), ("sin_", sin)):
        if tensor is not None and not tensor.is_floating_point():
            raise InputError(f"{label} must be a floating-point tensor, not {tensor.dtype}")
    for label, tensor in ((name, table), ("sin_", sin), ("cu_seqlens", cu_seqlens), ("offsets", offsets)):
        if tensor is not None and tensor.device != t.device:
            raise InputError(f"{label} is on {tensor.device} but t is on {t.device}")
    if k is not None and not is_pair(t, k, options.order):
        forms = (f"{each.dtype} {tuple(each.shape)} on {each.device}" for each in (t, k))
        raise InputError(f"q and k must have heads, and differ only in how many, but they are {' and '.join(forms)}")
    if sin is not None and sin.shape != table.shape:
        raise InputError(f"cos_ is {tuple(table.shape)} but sin_ is {tuple(sin.shape)}")

    seq, batch, _, dim = _canonical(t.shape, options.order, 1)
    view = table_view(table, options) if table.dim() == (3 if options.order[0] == "b" else 4) else None
    if view is None or view.shape[2] != 1 or (view.shape[1] != 1 and view.shape[1] != batch):
        rows = "1" if batch == 1 else f"1 or {batch}"
        wanted = f"({rows}, positions, rot)" if options.order[0] == "b" else f"(positions, {rows}, 1, rot)"
        raise InputError(f"{name} must be {wanted}, not {tuple(table.shape)}")
    positions, rot = view.shape[0], view.shape[3]
    if rot % 2:
        raise InputError(f"the rotary size must be even, but {name} has {rot} channels")
    if rot > dim:
        raise InputError(f"{name} has {rot} channels but the head dimension is only {dim}")
    if cu_seqlens is None and positions < seq:
        raise InputError(f"{name} has {positions} positions but t needs {seq}")

    for label, tensor in (("cu_seqlens", cu_seqlens), ("offsets", offsets)):
        if tensor is not None and (tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64)):
            raise InputError(f"{label} must be a vector of int32 or int64, not {tensor.dtype} {tuple(tensor.shape)}")
    if cu_seqlens is not None and cu_seqlens.shape[0] == 0:
        raise InputError("cu_seqlens is empty: it must start with 0")
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if offsets is not None and offsets.shape[0] != sequences:
        raise InputError(f"offsets has {offsets.shape[0]} entries but there are {sequences} sequences")


def validate_positions(
    t: torch.Tensor, table: torch.Tensor, sin: Any, cu_seqlens: Any, offsets: Any, options: Options, k: Any = None
) -> None:
    """Checks the values of `cu_seqlens` and `offsets`. On a GPU that would stall the host, so kernels clamp instead."""
    if (cu_seqlens is None and offsets is None) or not is_readable(cu_seqlens, offsets):
        return
    seq, batch, *_ = _canonical(t.shape, options.order, 1)
    lengths = [seq] * batch
    if cu_seqlens is not None:
        ends = cu_seqlens.tolist()
        lengths = [end - start for start, end in pairwise(ends)]
        if ends[0] != 0 or min(lengths, default=0) < 0 or ends[-1] > seq:
            raise InputError(f"cu_seqlens must rise from 0 to at most the {seq} tokens of t, not {ends!s:.200}")
    starts = [0] * len(lengths) if offsets is None else offsets.tolist()
    if min(starts, default=0) < 0:
        raise InputError(f"offsets must not be negative, but one is {min(starts)}")
    needed = max((start + length for start, length in zip(starts, lengths, strict=True) if length), default=0)
    if needed > (positions := table.shape[options.order[0] == "b"]):
        raise InputError(f"the table of angles has {positions} positions but the longest sequence needs {needed}")
