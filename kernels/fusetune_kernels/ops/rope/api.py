"""The public RoPE functions."""

from numbers import Integral
from typing import Any

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.ops.rope import arguments
from fusetune_kernels.ops.rope.arguments import Options
from fusetune_kernels.ops.rope.description import KERNEL
from fusetune_kernels.runtime.tensors import require_tensors

Tensor = torch.Tensor

_OPTIONS = {
    (order, interleaved, batch_first): Options(order, "interleaved" if interleaved else "half", batch_first)
    for order in arguments.AXES
    for interleaved in (False, True)
    for batch_first in (False, True)
}


def fused_apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    transpose_output_memory: bool = False,
    *,
    offsets: int | Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Rotates `t`, (seq, batch, heads, dim), by the angles `freqs`, (at least seq, 1 or batch, 1, rot).

    Channels past `rot` pass through. With `transpose_output_memory` the output, and the gradient of `t`, are stored
    batch first. `offsets` is the position of the first token: one number, or an integer tensor with one for each
    sequence. `interleaved` pairs each channel with its neighbour, as GPT-J does, instead of with the other half.
    """
    if not (isinstance(t, Tensor) and isinstance(freqs, Tensor)):
        require_tensors(t=t, freqs=freqs)
    if offsets is not None and not isinstance(offsets, Tensor):
        freqs, offsets = freqs[_position(offsets) :], None
    return KERNEL(t, freqs, None, None, offsets, _OPTIONS["sbhd", bool(interleaved), bool(transpose_output_memory)])


def fused_apply_rotary_pos_emb_cached(
    t: Tensor,
    cos_: Tensor,
    sin_: Tensor,
    transpose_output_memory: bool = False,
    *,
    offsets: int | Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """`fused_apply_rotary_pos_emb` with the cosines and sines of the angles given. They are rounded to `t.dtype`."""
    if not (isinstance(t, Tensor) and isinstance(cos_, Tensor) and isinstance(sin_, Tensor)):
        require_tensors(t=t, cos_=cos_, sin_=sin_)
    if offsets is not None and not isinstance(offsets, Tensor):
        cos_, sin_, offsets = cos_[_position(offsets) :], sin_[_position(offsets) :], None
    return KERNEL(t, cos_, sin_, None, offsets, _OPTIONS["sbhd", bool(interleaved), bool(transpose_output_memory)])


def fused_apply_rotary_pos_emb_thd(
    t: Tensor, cu_seqlens: Tensor, freqs: Tensor, *, offsets: int | Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """`fused_apply_rotary_pos_emb` for packed sequences, (tokens, heads, dim).

    Positions restart at each entry of `cu_seqlens`, which begins with 0. Tokens after its last entry pass through.
    """
    require_tensors(t=t, cu_seqlens=cu_seqlens, freqs=freqs)
    if offsets is not None and not isinstance(offsets, Tensor):
        freqs, offsets = freqs[_position(offsets) :], None
    return KERNEL(t, freqs, None, cu_seqlens, offsets, _OPTIONS["thd", bool(interleaved), False])


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Rotates the first half of the channels of `t`, (batch, img_h * img_w, heads, dim), by row and the rest by column.

    The tables are (1, at least img_h or img_w, 1, dim / 2).
    """
    require_tensors(t=t, cos_h=cos_h, sin_h=sin_h, cos_w=cos_w, sin_w=sin_w)
    if t.dim() != 4 or min(img_h, img_w) < 0 or t.shape[1] != img_h * img_w or t.shape[3] % 4:
        raise InputError(f"t must be (batch, {img_h} × {img_w}, heads, a multiple of 4), not {tuple(t.shape)}")
    half = t.shape[3] // 2
    tables = ("cos_h", cos_h, img_h), ("sin_h", sin_h, img_h), ("cos_w", cos_w, img_w), ("sin_w", sin_w, img_w)
    for name, table, size in tables:
        if table.dim() != 4 or table.shape != (1, table.shape[1], 1, half) or table.shape[1] < size:
            raise InputError(f"{name} must be (1, at least {size}, 1, {half}), not {tuple(table.shape)}")
        if table.device != t.device:
            raise InputError(f"{name} is on {table.device} but t is on {t.device}")

    def by_token(rows: Tensor, columns: Tensor) -> Tensor:
        joined = rows.new_empty((img_h, img_w, 2 * half), dtype=t.dtype)
        joined[..., :half], joined[..., half:] = rows[0, :img_h], columns[0, :img_w, 0]
        return joined.view(1, img_h * img_w, 2 * half)

    return KERNEL(t, by_token(cos_h, cos_w), by_token(sin_h, sin_w), None, None, Options("bshd", "2d", True))


def rotate_heads_first(t: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """RoPE as transformers calls it: `t` is (batch, heads, seq, dim), and the tables are (1 or batch, seq, rot)."""
    return KERNEL(t, cos, sin, None, None, _OPTIONS["bhsd", bool(interleaved), True])


def rotate_pair(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """`rotate_heads_first` of `q` and of `k`, in one launch if they differ only in their strides and heads."""
    if q.requires_grad == k.requires_grad and arguments.is_pair(q, k, "bhsd"):
        return KERNEL(q, cos, sin, None, None, _OPTIONS["bhsd", bool(interleaved), True], k)
    return rotate_heads_first(q, cos, sin, interleaved), rotate_heads_first(k, cos, sin, interleaved)


def _position(offset: Any) -> Any:
    if not isinstance(offset, int | torch.SymInt | Integral) or offset < 0:
        raise InputError(f"offsets must be a position from 0, or an integer tensor of them, not {offset!r}")
    return offset
