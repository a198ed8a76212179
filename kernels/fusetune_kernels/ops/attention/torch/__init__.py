"""The backends of PyTorch's `scaled_dot_product_attention` as candidates, corrected where they differ from us.

Each backend's own operator is called, because the public function returns no `lse` and hides its backward pass.
Every correction is chosen once, in `prepare`, so a call that needs none pays only for the views.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.layouts import dense_strides
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.attention import reference
from fusetune_kernels.ops.attention.arguments import Options, Sizes
from fusetune_kernels.ops.attention.torch import operators
from fusetune_kernels.ops.attention.visibility import blind_queries, key_ranges, without

Tensor = torch.Tensor
_CPU_LOSES_NAN_BELOW = 64  # with fewer keys than one of its vectors holds, a NaN query gives zeros and an lse of 0
_SEQ_FIRST = 0, 2, 1, 3  # our own order in memory, as axes of (batch, heads, seq, dim)


def _readable(t: Tensor) -> bool:
    """Whether the backends can take (batch, seq, heads, dim) with these strides.

    They lay a result out by sorting its input's strides, and then assume that its channels are adjacent. So no two
    elements may share memory, except that on the CPU a batch or the heads may be expanded.
    """
    if t.stride(3) != 1:
        return False
    reach = t.shape[3]
    for axis in sorted(range(3), key=t.stride):
        size, stride = t.shape[axis], t.stride(axis)
        if t.is_cpu and stride == 0 and axis != 1:
            continue
        if stride < (reach if size > 1 else t.shape[3]) or (stride % 8 and not t.is_cpu):
            return False
        reach += (size - 1) * stride
    return True


def _heads_first(like: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that gives a tensor with these strides as the backends need it."""

    def copied(t: Tensor) -> Tensor:
        return t.clone(memory_format=torch.contiguous_format).transpose(1, 2)

    if not _readable(like):
        return copied
    if like.is_cpu:
        return lambda t: t.transpose(1, 2)
    return lambda t: copied(t) if t.data_ptr() & 15 else t.transpose(1, 2)


def _dense(shape: tuple[int, ...], order: tuple[int, ...] | list[int]) -> Callable[[Tensor], Tensor]:
    """A function that gives a tensor of this shape aligned, with no gaps, and with its axes in this order in memory."""
    strides = dense_strides(shape, order)

    def arranged(t: Tensor) -> Tensor:
        if not t.data_ptr() & 15:
            if t.stride() == strides:
                return t
            if t.permute(order).is_contiguous():  # only the strides of axes of length 1 differ
                return t.as_strided(shape, strides)
        return t.new_empty_strided(shape, strides).copy_(t)

    return arranged


def _scaling(options: Options, dim: int) -> tuple[float, Callable[[Tensor], Tensor]]:
    """A positive scale, and a function for q and dq. The backends scale after masking, so q takes the sign."""
    scale = options.factor(dim)
    sign = -1.0 if scale < 0 else 0.0
    return abs(scale) or 1.0, (lambda t: t) if scale > 0 else (lambda t: t * sign)


def _require_cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> None:
    """Its limits change with the versions of torch and cuDNN, and its operator does not check them."""
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1])
    if not torch.backends.cuda.can_use_cudnn_attention(call):
        raise RuntimeError(f"torch {torch.__version__} does not allow cuDNN's attention for this call")


def prepare(problem: Problem, params: Params, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Launch:
    backward, options, backend = problem.pass_ == "backward", rest[3], params["backend"]
    if backend == "math":
        return _detached(reference.backward if backward else reference.forward)
    if problem["packed"]:
        return _packed(q, k, v, options, backward)
    g = Sizes.of(q, v)
    if rest[2] is not None or options.binding_window(g.queries, g.keys):
        return _masked(g, options, (operators.ON_CPU if q.is_cpu else operators.ON_GPU)[backend][backward], backward)
    blind = max(g.queries - g.keys, 0) if options.causal else 0  # the first queries see no key
    causal, (scale, signed) = options.causal and g.queries - blind > 1, _scaling(options, g.dim)
    run: Any = (operators.ON_CPU if q.is_cpu else operators.ON_GPU)[backend][backward]
    view_q, view_k, view_v = map(_heads_first, (q, k, v))
    check_nan = q.is_cpu and g.keys < _CPU_LOSES_NAN_BELOW

    def queries(q: Tensor) -> Tensor:
        return signed(view_q(q)[:, :, blind:] if blind else view_q(q))

    if backend == "cudnn" and q.device.type == "cuda":
        _require_cudnn(queries(q), view_k(k), view_v(v), causal)

    def launch_forward(
        q: Tensor, k: Tensor, v: Tensor, q_ends: None, k_ends: None, key_mask: None, options: Options
    ) -> Any:
        out, lse = run(queries(q), view_k(k), view_v(v), causal, scale)
        if check_nan and not lse.all():
            return reference.forward(q, k, v, q_ends, k_ends, key_mask, options)
        out = out.transpose(1, 2)
        if blind:
            out, lse = pad(out, (0, 0, 0, 0, blind, 0)), pad(lse, (blind, 0), value=-math.inf)
        return out.contiguous(), lse.contiguous()

    if not backward:
        return launch_forward
    rows = g.batch, g.heads, g.queries - blind
    dense_lse, like_out = _dense(rows, (0, 1, 2)), _dense((*rows, g.value_dim), _SEQ_FIRST)

    def launch_backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
        q, (out, lse, dout), arranged = queries(q), rest[4:7], like_out
        if blind:
            out, lse, dout = out[:, blind:], lse[:, :, blind:], dout[:, blind:]
        if backend == "cudnn":
            # Some versions of torch cache its plans without the strides of out and dout. A plan is shared with
            # torch's own calls, so both must be in the order that those use: q's, which a copy of q may have changed.
            arranged = _dense((*rows, g.value_dim), sorted(range(4), key=q.stride, reverse=True))
        out, dout = arranged(out.transpose(1, 2)), arranged(dout.transpose(1, 2))
        dq, dk, dv = run(dout, q, view_k(k), view_v(v), out, dense_lse(lse), causal=causal, scale=scale)
        dq = signed(dq).transpose(1, 2)
        dq = pad(dq, (0, 0, 0, 0, blind, 0)) if blind else dq
        return dq.contiguous(), dk.transpose(1, 2).contiguous(), dv.transpose(1, 2).contiguous()

    return launch_backward


def _masked(g: Sizes, options: Options, run: Any, backward: bool) -> Launch:
    """The window and the padding as one additive mask. The backends mishandle a row that it hides entirely."""
    (scale, signed), rows = _scaling(options, g.dim), (g.batch, g.heads, g.queries)
    dense_lse, like_out = _dense(rows, (0, 1, 2)), _dense((*rows, g.value_dim), _SEQ_FIRST)
    like_q, like_k, like_v = (
        _dense(shape, _SEQ_FIRST)
        for shape in ((*rows, g.dim), *((g.batch, g.kv_heads, g.keys, dim) for dim in (g.dim, g.value_dim)))
    )

    def inputs(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, ...]:
        first, end = key_ranges(g, None, None, options, q.device)
        key, ranged = torch.arange(g.keys, device=q.device), options.causal or options.window is not None
        if key_mask is None:
            real = q.new_ones((1, g.keys), dtype=torch.bool)
        else:
            real, k, v = key_mask, without(k, ~key_mask), without(v, ~key_mask)
        visible = real[:, None] & ((key >= first[:, None]) & (key < end[:, None])) if ranged else real[:, None]
        blind = blind_queries(first, end, real)
        q = like_q(signed(without(q, blind)).transpose(1, 2))
        return q, like_k(k.transpose(1, 2)), like_v(v.transpose(1, 2)), operators.additive(visible, q), blind

    def launch_forward(q: Tensor, k: Tensor, v: Tensor, q_ends: None, k_ends: None, key_mask: Any, _: Options) -> Any:
        *given, mask, blind = inputs(q, k, v, key_mask)
        out, lse = run(*given, False, scale, mask)
        out, lse = without(out.transpose(1, 2), blind), lse.masked_fill(blind[:, None], -math.inf)
        if q.is_cpu and not lse.all():  # it may have taken a NaN query for a hidden row
            return reference.forward(q, k, v, None, None, key_mask, options)
        return out.contiguous(), lse.contiguous()

    def launch_backward(q: Tensor, k: Tensor, v: Tensor, q_ends: None, k_ends: None, key_mask: Any, *rest: Any) -> Any:
        (*given, mask, blind), (out, lse, dout) = inputs(q, k, v, key_mask), rest[1:4]
        out, dout = like_out(out.transpose(1, 2)), like_out(dout.transpose(1, 2))
        lse = dense_lse(lse.masked_fill(blind[:, None], 0))
        dq, dk, dv = (t.transpose(1, 2) for t in run(dout, *given, out, lse, causal=False, scale=scale, mask=mask))
        if key_mask is not None:
            dk, dv = without(dk, ~key_mask), without(dv, ~key_mask)
        return signed(dq).contiguous(), dk.contiguous(), dv.contiguous()

    return _detached(launch_backward if backward else launch_forward)


def _packed(q: Tensor, k: Tensor, v: Tensor, options: Options, backward: bool) -> Launch:
    """The variable-length flash operator, which takes no batch axis."""
    views, dense = [_heads_first(t) for t in (q, k, v)], _dense(tuple(q.shape[1:]), (0, 1, 2))
    scale, signed = _scaling(options, q.shape[3])

    def inputs(*given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (view(t)[0].transpose(0, 1) for view, t in zip(views, given, strict=True))
        return signed(q), k, v

    def batched(*results: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.contiguous().unsqueeze(0) for each in results)

    def launch_forward(q: Tensor, k: Tensor, v: Tensor, q_ends: Tensor, k_ends: Tensor, *_: Any) -> Any:
        return batched(*operators.packed_flash(*inputs(q, k, v), q_ends, k_ends, causal=options.causal, scale=scale))

    def launch_backward(
        q: Tensor, k: Tensor, v: Tensor, q_ends: Tensor, k_ends: Tensor, key_mask: None, options: Options, *rest: Any
    ) -> Any:
        out, lse, dout = (each[0] for each in rest[:3])
        given = dense(dout), *inputs(q, k, v), dense(out), lse, q_ends, k_ends
        dq, dk, dv = operators.packed_flash_backward(*given, causal=options.causal, scale=scale)
        return batched(signed(dq), dk, dv)

    return _detached(launch_backward if backward else launch_forward)


def _detached(function: Callable[..., tuple[Tensor, ...]]) -> Launch:
    """Autograd forbids writing to a view that a custom function returned."""
    return lambda *args: tuple(each.detach() for each in function(*args))
