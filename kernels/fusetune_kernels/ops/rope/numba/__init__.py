"""RoPE on the CPU, in Numba.

For each position the kernel first builds two rounded float32 rows, C and S, with the signs and the pass folded in.
Every head is then `out[i] = x[i] * C[i] + x[partner of i] * S[i]`, with each product and the sum rounded. For half
precision, two more rows follow them, for the quicker way in `halves.py`.
"""

from functools import cache
from typing import Any

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.numba.pointers import copy_one, item_bytes, pointer, scratch
from fusetune_kernels.backends.numba.simd import (
    convert_row,
    fence,
    load,
    move,
    prefetch,
    put_result,
    rounded,
    rounded_result,
    store,
    swap_neighbours,
    transpose8,
    width,
    zeros,
)
from fusetune_kernels.backends.numba.target import HAS_FMA, HAS_FP16
from fusetune_kernels.backends.numba.threads import Frame, Task, inline, next_item, outline
from fusetune_kernels.backends.pages import allocator
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.rope.arguments import Options, Sizes, output_strides, table_strides
from fusetune_kernels.ops.rope.numba.halves import STEP, WORDS, in_range, prepare_step, rotate_step
from fusetune_kernels.ops.rope.numba.trig import cos_and_sin, library_functions

_SCRATCH = 65536  # bytes for the rows C and S, and again for heads gathered from a strided input
_AHEAD = 2048  # bytes of input to prefetch
_ORDERS = {"seq": 0, "batch": 1, "heads": 2}
_SEQ, _BATCH, _HEADS = _ORDERS.values()
_ANGLES, _FP32, _SAME = range(3)  # what the tables hold

_LAYOUT = ("heads", "x_seq", "x_batch", "x_head", "x_dim", "out_seq", "out_batch")  # k has its own

_FRAME = Frame(
    each_call="x out table sin ends offsets k_x k_out",
    fixed=f"seq batch dim rot span sequences {' '.join(f'{name} k_{name}' for name in _LAYOUT)} out_head "
    "table_seq table_batch holds cos_at sin_at backward tile order streaming quick",
)


@inline
def _fold_signs(c: Any, s: Any, span: int, backward: bool, out: Any, like: Any) -> None:
    low, high = rounded(load(s, like), out), rounded(load(s + span, like), out)
    store(s, high if backward else -low)
    store(s + span, -low if backward else high)
    store(c, rounded(load(c, like), out))
    store(c + span, rounded(load(c + span, like), out))


@outline
def _build_rows(f: Any, c: Any, at: int, table: Any, sin: Any) -> bool:
    """The rows, one after another, from the table row at element `at`. Returns whether the quicker way may be used."""
    rot, span, backward = f.rot, f.span, f.backward != 0
    s = c + rot
    if f.holds == _ANGLES:
        cos_and_sin(c, s, pointer(f.table, "fp32") + at, rot, table, f.cos_at, f.sin_at)
    elif f.holds == _FP32:
        convert_row(c, pointer(f.table, "fp32") + at, rot)
        convert_row(s, pointer(f.sin, "fp32") + at, rot)
    else:
        convert_row(c, table + at, rot)
        convert_row(s, sin + at, rot)
    for group in range(0, rot, 2 * span):
        for i in range(group, group + span - 7, 8):
            _fold_signs(c + i, s + i, span, backward, table, zeros(8))
        for i in range(group + (span & -8), group + span):
            _fold_signs(c + i, s + i, span, backward, table, zeros(1))
    quick = f.quick != 0
    for i in range(0, rot if quick else 0, STEP):
        quick &= prepare_step(c + 2 * rot + i, c + i, rot, table)
    return quick


@inline
def _mix(out: Any, own: Any, partner: Any, c: Any, rot: int, streaming: bool) -> None:
    total = rounded_result(own * load(c, own), out) + rounded_result(partner * load(c + rot, own), out)
    put_result(out, total, streaming)


@inline
def _pairs(out: Any, x: Any, c: Any, i: int, end: int, span: int, rot: int, streaming: bool, like: Any) -> int:
    while i + width(like) <= end:
        low, high = load(x + i, like), load(x + i + span, like)
        _mix(out + i, low, high, c + i, rot, streaming)
        _mix(out + i + span, high, low, c + i + span, rot, streaming)
        i += width(like)
    return i


@outline
def _rotate(
    f: Any, out: Any, out_step: int, x: Any, x_step: int, c: Any, c_step: int, rot: int, rows: int, quick: bool
) -> None:
    """`rows` heads whose channels are adjacent in memory. After one that is out of range, none is tried quickly."""
    dim, span, streaming = f.dim, f.span, f.streaming != 0
    line, ahead = 64 // item_bytes(x), _AHEAD // item_bytes(x)
    read_ahead, write_ahead = (f.x_head, f.out_head) if f.order == _HEADS else (ahead, ahead)
    for _ in range(rows):
        for i in range(0, dim, line):
            prefetch(x + i + read_ahead)
            if not streaming:
                prefetch(out + i + write_ahead)
        done = 0
        if item_bytes(x) == 2 and quick:
            seen = zeros(WORDS)
            while done < rot:
                if span == 1:
                    seen = rotate_step(out + done, x + done, c + 2 * rot + done, None, rot, streaming, seen)
                    done += STEP
                else:
                    for i in range(done, done + span, STEP):
                        seen = rotate_step(out + i, x + i, c + 2 * rot + i, span, rot, streaming, seen)
                    done += 2 * span
            quick = in_range(seen, x)
            done = rot if quick else 0
        while span == 1 and done + 16 <= rot:
            own = load(x + done, zeros(16))
            _mix(out + done, own, swap_neighbours(own), c + done, rot, streaming)
            done += 16
        while done < rot:
            end = done + span
            i = _pairs(out, x, c, done, end, span, rot, streaming, zeros(16))
            if i < end:
                i = _pairs(out, x, c, i, end, span, rot, False, zeros(4))
                _pairs(out, x, c, i, end, span, rot, False, zeros(1))
            done = end + span
        while done + 16 <= dim:
            move(out + done, x + done, zeros(16), streaming)
            done += 16
        while done < dim:
            copy_one(out + done, x + done)
            done += 1
        out, x, c = out + out_step, x + x_step, c + c_step


@outline
def _gather(stage: Any, x: Any, heads: int, dim: int, x_head: int, x_dim: int) -> None:
    """Copies heads with any strides into contiguous rows, in 8×8 blocks where heads are adjacent."""
    block_heads, block_dim = (heads & -8, dim & -8) if x_head == 1 else (0, 0)
    for i in range(0, block_dim, 8):
        for h in range(0, block_heads, 8):
            for line in range(8 * item_bytes(x) // 8):
                prefetch(x + (i + 16) * x_dim + h * 8 + line * (64 // item_bytes(x)))
            transpose8(stage + h * dim + i, dim, x + i * x_dim + h, x_dim)
    for h in range(heads):
        for i in range(block_dim if h < block_heads else 0, dim):
            copy_one(stage + h * dim + i, x + h * x_head + i * x_dim)


@inline
def _position(f: Any, token: int, entry: int) -> int:
    """-1 for padding after the last packed sequence."""
    if f.ends:
        ends, last = pointer(f.ends, "i64"), f.sequences
        if token >= ends[last]:
            return -1
        while last - entry > 1:
            middle = (entry + last) >> 1
            entry, last = (middle, last) if ends[middle] <= token else (entry, middle)
        token -= ends[entry]
    return token + pointer(f.offsets, "i64")[entry] if f.offsets else token


@inline
def _locate(f: Any, second: int, token: int, entry: int) -> tuple[int, int, int, int, int, int, int, int, int]:
    """For t, or else k: the two addresses, a token's offset from each, the heads, and the steps within and past it."""
    if second:
        to, of = token * f.k_out_seq + entry * f.k_out_batch, token * f.k_x_seq + entry * f.k_x_batch
        return f.k_out, f.k_x, to, of, f.k_heads, f.k_x_head, f.k_x_dim, f.k_out_seq, f.k_x_seq
    to, of = token * f.out_seq + entry * f.out_batch, token * f.x_seq + entry * f.x_batch
    return f.out, f.x, to, of, f.heads, f.x_head, f.x_dim, f.out_seq, f.x_seq


@cache
def _task(dtype: str) -> Task:
    def work(f: Any) -> None:
        table, sin = pointer(f.table, dtype), pointer(f.sin, dtype)
        rows, stage = pointer(scratch(_SCRATCH), "fp32"), pointer(scratch(_SCRATCH), dtype)
        staged = _SCRATCH // (f.dim * item_bytes(stage))
        tiles, entries = -(-f.seq // f.tile), f.batch if f.order == _SEQ else 1
        built, tensors, quick = -1, 2 if f.k_heads else 1, False
        while True:
            item = next_item(f)
            if item >= tiles * f.batch // entries:
                break
            first, start = item // tiles, item % tiles * f.tile
            count = min(f.tile, f.seq - start)
            if f.order == _HEADS:
                quick, apart = True, (4 if f.quick else 2) * f.rot
                for i in range(count):
                    at = _position(f, start + i, first) * f.table_seq + first * f.table_batch
                    quick &= _build_rows(f, rows + apart * i, at, table, sin)
                for second in range(tensors):
                    out, x, out_at, x_at, heads, x_head, _, out_seq, x_seq = _locate(f, second, start, first)
                    to, of = pointer(out, dtype) + out_at, pointer(x, dtype) + x_at
                    for h in range(heads):
                        _rotate(f, to, out_seq, of + h * x_head, x_seq, rows, apart, f.rot, count, quick)
                        to += f.out_head
                continue
            for token in range(start, start + count):
                for entry in range(first, first + entries):
                    position = _position(f, token, entry)
                    rot, at = f.rot if position >= 0 else 0, position * f.table_seq + entry * f.table_batch
                    if rot and at != built:
                        built, quick = at, _build_rows(f, rows, at, table, sin)
                    for second in range(tensors):
                        out, x, out_at, x_at, heads, x_head, x_dim, _, _ = _locate(f, second, token, entry)
                        to, of = pointer(out, dtype) + out_at, pointer(x, dtype) + x_at
                        if x_dim == 1:
                            _rotate(f, to, f.out_head, of, x_head, rows, 0, rot, heads, quick)
                            continue
                        for h in range(0, heads, staged):
                            some, step = min(staged, heads - h), f.dim if x_head else 0
                            _gather(stage, of + h * x_head, some if x_head else 1, f.dim, x_head, x_dim)
                            _rotate(f, to + h * f.out_head, f.out_head, stage, step, rows, 0, rot, some, quick)
        if f.streaming:
            fence()

    return _FRAME.compile(work)


def _table_converter(t: torch.Tensor, table: torch.Tensor, sin: torch.Tensor | None) -> Any:
    """None if the kernel can read the tables as they are; else a function that gives cosines and sines it can read."""
    if sin is None:
        if table.dtype == torch.float32 and table.stride(-1) == 1 and library_functions():
            return None
    elif (
        table.dtype == sin.dtype in (torch.float32, t.dtype) and table.stride() == sin.stride() and sin.stride(-1) == 1
    ):
        return None
    dtype = t.dtype

    def convert(table: torch.Tensor, sin: torch.Tensor | None) -> list[torch.Tensor]:
        pair = (table.cos(), table.sin()) if sin is None else (table, sin)
        return [each.to(dtype).contiguous() for each in pair]

    return convert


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
    makers = [allocator(x.shape, output_strides(x.shape, options), x.dtype, params["huge_pages"]) for x in given]
    empty, empty_k = makers[0], makers[-1]
    if t.numel() == 0:
        return lambda *args: (empty(), empty_k()) if args[6:] else empty()
    copy_first, convert = params["copy"], _table_converter(t, table, sin)
    sizes = [Sizes.of(torch.empty(x.shape, device="meta") if copy_first else x, table, options) for x in given]
    g, layouts = sizes[0], [(each.shape[2], *each.strides, *each.out_strides[:2]) for each in sizes]
    seq, batch, _, dim = g.shape
    holds = _SAME if convert else _ANGLES if sin is None else _FP32 if sin.dtype == torch.float32 else _SAME
    table_seq, table_batch, _ = table_strides(torch.empty(table.shape, device="meta") if convert else table, options)
    cos_at, sin_at = (holds == _ANGLES and library_functions()) or (0, 0)
    order, tile = _ORDERS[params["order"]], params["tile"]
    quick = t.itemsize == 2 and HAS_FMA and HAS_FP16 and (g.rot if g.span == 1 else g.span) % STEP == 0
    if order == _HEADS:
        if all(each.strides[3] == 1 for each in sizes) and cu_seqlens is None and g.rot:
            tile = min(tile, _SCRATCH // ((16 if quick else 8) * g.rot))
        else:
            order = _BATCH
    run = _task(problem.dtype).bind(
        params["threads"],
        **dict(zip(_LAYOUT, layouts[0], strict=True)),
        **{f"k_{name}": 0 if k is None else value for name, value in zip(_LAYOUT, layouts[-1], strict=True)},
        seq=seq, batch=batch, dim=dim, rot=g.rot, span=g.span, out_head=g.out_strides[2],
        sequences=0 if cu_seqlens is None else cu_seqlens.shape[0] - 1,
        table_seq=table_seq, table_batch=table_batch, holds=holds, cos_at=cos_at, sin_at=sin_at,
        backward=options.backward, tile=tile, order=order, streaming=params["streaming"], quick=quick,
    )  # fmt: skip

    def launch(t: Any, table: Any, sin: Any, cu_seqlens: Any, offsets: Any, options: Options, k: Any = None) -> Any:
        if copy_first:
            t, k = t.contiguous(), None if k is None else k.contiguous()
        if convert:
            table, sin = convert(table, sin)
        out, sin_at, ends_at, offsets_at = empty(), 0 if sin is None else sin.data_ptr(), 0, 0
        if cu_seqlens is not None:
            ends_at = (cu_seqlens := cu_seqlens.long().contiguous()).data_ptr()
        if offsets is not None:
            offsets_at = (offsets := offsets.long().contiguous()).data_ptr()
        if k is None:
            run(t.data_ptr(), out.data_ptr(), table.data_ptr(), sin_at, ends_at, offsets_at, 0, 0)
            return out
        k_out = empty_k()
        run(t.data_ptr(), out.data_ptr(), table.data_ptr(), sin_at, ends_at, offsets_at, k.data_ptr(), k_out.data_ptr())
        return out, k_out

    return launch
