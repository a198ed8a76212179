"""The public attention function, its operators and its gradients."""

import math
from functools import partial
from typing import Any, cast

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.attention import geometry, problems, reference
from fusetune_kernels.attention.geometry import Form, Geometry
from fusetune_kernels.attention.sdpa import switches
from fusetune_kernels.attention.tuning import KERNEL
from fusetune_kernels.backends.routes import AUTOGRAD, COMPOSITE, DIRECT, OPERATOR, plain_apply, require_tensors, route
from fusetune_kernels.description import Launch
from fusetune_kernels.runtime.dispatch import Dispatcher, layout_key
from fusetune_kernels.runtime.shortcuts import Shortcuts
from fusetune_kernels.sharding import is_sharded

Tensor = torch.Tensor

_dispatch = Dispatcher(KERNEL, partial(problems.describe, KERNEL))
_shortcuts = Shortcuts(_dispatch)
_FULL, _CAUSAL = Form(False), Form(True)
_autocasting = torch._C._is_any_autocast_enabled
_compiling = torch.compiler.is_dynamo_compiling


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Any:
    """softmax(scale · q kᵀ) v, for q (batch, sq, heads, d), k (batch, sk, kv heads, d) and v (batch, sk, kv heads, dv).

    Returns `out`, (batch, sq, heads, dv), and with `return_lse` also the fp32 log of each softmax's denominator,
    (batch, heads, sq). Both are contiguous and differentiable. `scale` is 1/√d unless given. The `causal` mask aligns
    the last query with the last key; a query that sees no key gives zeros and an `lse` of -inf.

    With `cu_seqlens` the tensors hold packed sequences that start at its entries, and have no batch axis or a batch
    of 1. `cu_seqlens_k` divides k and v if their lengths differ from q's. Tokens after the last entry are padding.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        require_tensors(q=q, k=k, v=v)
    form = (_CAUSAL if causal else _FULL) if scale is None else Form(bool(causal), _number(scale))
    if _autocasting():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if cu_seqlens is None:
        both = apply(q, k, v, None, cu_seqlens_k, form)
        return both if return_lse else both[0]
    k_ends = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    require_tensors(cu_seqlens=cu_seqlens, cu_seqlens_k=k_ends)
    if cu_seqlens_k is None and q.dim() == k.dim() >= 3 and q.shape[-3] != k.shape[-3]:
        raise InputError(f"q has {q.shape[-3]} tokens but k has {k.shape[-3]}, so cu_seqlens_k must be given too")
    if q.dim() == k.dim() == v.dim() == 3:
        out, lse = apply(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), cu_seqlens, k_ends, form)
        out, lse = out.squeeze(0), lse.squeeze(0)
    else:
        out, lse = apply(q, k, v, cu_seqlens, k_ends, form)
    return (out, lse) if return_lse else out


def _number(scale: Any) -> float:
    if not isinstance(scale, int | float | torch.SymFloat) or not -math.inf < scale < math.inf:
        raise InputError(f"scale must be a finite number, not {scale!r}")
    return cast(float, scale) * 1.0  # `float()` would make torch.compile specialise on its value


def _autocast(t: Tensor) -> Tensor:
    kind = t.device.type
    eligible = t.is_floating_point() and t.dtype != torch.float64 and torch.amp.is_autocast_available(kind)
    return t.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else t


def apply(q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, form: Form) -> tuple[Tensor, Tensor]:
    if not _compiling() and (known := _shortcuts.find((form, switches()), q, k, v, q_ends, k_ends)):
        return known.launch(q, k, v, q_ends, k_ends, form)
    way = route(q, k, v)
    if way == DIRECT:
        return _run(q, k, v, q_ends, k_ends, form, call=_remember if q_ends is None else _dispatch)
    if way == AUTOGRAD:
        return _with_gradient(q, k, v, q_ends, k_ends, form)
    if is_sharded(q, k, v):
        from fusetune_kernels.sharding.attention import sharded_attention

        return sharded_attention(apply, q, k, v, q_ends, k_ends, form)
    geometry.validate(q, k, v, q_ends, k_ends)
    if way == COMPOSITE:
        if q_ends is not None and q.is_cpu and not torch.compiler.is_compiling():
            geometry.validate_ends(q, k, q_ends, k_ends)
        return reference.forward(q, k, v, q_ends, k_ends, form)
    return _forward(q, k, v, q_ends, k_ends, *form)


def _remember(key: tuple[Any, ...], *args: Any) -> Any:
    return _shortcuts.run(key, *args, form=key[:2])  # the form and the switches, as `apply` asks for it


def _run(
    q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, form: Form, *results: Any, call: Launch = _dispatch
) -> Any:
    """Either pass: the backward one also gives out, lse and their gradients."""
    key: tuple[Any, ...] = form, switches(), layout_key(q), layout_key(k), layout_key(v)
    if k_ends is not None or q_ends is not None:
        geometry.validate(q, k, v, q_ends, k_ends)
        if q.is_cpu:
            geometry.validate_ends(q, k, q_ends, k_ends)
        key += (q_ends.shape, q_ends.dtype, k_ends.dtype)
    if results:
        key += (results[2].stride(), results[3] is None)
    return call(key, q, k, v, q_ends, k_ends, form, *results)


def _save(ctx: Any, tensors: Any, form: Form) -> None:
    # Autograd refuses to save a tensor made under inference_mode, such as a cache of keys.
    ctx.save_for_backward(*(each.clone() if each is not None and each.is_inference() else each for each in tensors))
    ctx.set_materialize_grads(False)
    ctx.form = form


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, q_ends, k_ends, out, lse = ctx.saved_tensors
    dout = out.new_zeros(()).expand_as(out) if dout is None else dout
    way = route(q, k, v, dout, dlse)
    if way == DIRECT:
        return _run(q, k, v, q_ends, k_ends, ctx.form, out, lse, dout, dlse)
    if way == OPERATOR and not torch.is_grad_enabled():
        return _backward(q, k, v, q_ends, k_ends, *ctx.form, out, lse, dout, dlse)
    return reference.backward(q, k, v, q_ends, k_ends, ctx.form, out, lse, dout, dlse)  # it has a derivative too


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, form: Form) -> Any:
        out, lse = apply(q, k, v, q_ends, k_ends, form)
        _save(ctx, (q, k, v, q_ends, k_ends, out, lse), form)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, *grads), None, None, None


_with_gradient = plain_apply(_Attention)


@torch.library.custom_op("fusetune::attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, q_ends: Tensor | None, k_ends: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    return _run(q, k, v, q_ends, k_ends, Form(causal, scale))


@torch.library.custom_op("fusetune::attention_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_ends: Tensor | None,
    k_ends: Tensor | None,
    causal: bool,
    scale: float | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    geometry.validate_results(q, v, out, lse, dout, dlse)
    return _run(q, k, v, q_ends, k_ends, Form(causal, scale), out, lse, dout, dlse)


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    geometry.validate(q, k, v, q_ends, k_ends)
    g = Geometry.of(q, v)
    return q.new_empty(g.out_shape), q.new_empty(g.lse_shape, dtype=geometry.wide_dtype(q.dtype))


@_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


_forward.register_autograd(
    lambda ctx, dout, dlse: (*_gradients(ctx, dout, dlse), None, None, None, None),
    setup_context=lambda ctx, inputs, output: _save(ctx, (*inputs[:5], *output), Form(*inputs[5:])),
)
