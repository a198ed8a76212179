"""Attention as a `Kernel`."""

from typing import Any

import torch

from fusetune_core.space import Space
from fusetune_kernels.backends import folders
from fusetune_kernels.hooks import Hooks, Operator
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.attention import arguments, presets, problems, reference, sdpa, spaces
from fusetune_kernels.ops.attention.arguments import Options, Sizes

Tensor = torch.Tensor


def _is_forward(*args: Any) -> bool:
    return len(args) == 6


def _reference(*args: Any) -> tuple[Tensor, ...]:
    return reference.forward(*args) if _is_forward(*args) else reference.backward(*args)


def _formula(*args: Any) -> tuple[Tensor, ...]:
    arguments.validate(*args)
    arguments.validate_ends(*args)
    return _reference(*args)


def _outputs(*args: Any) -> tuple[Tensor, ...]:
    arguments.validate(*args)
    q, k, v = args[:3]
    if not _is_forward(*args):
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    g = Sizes.of(q, v)
    return q.new_empty(g.out_shape), q.new_empty(g.lse_shape, dtype=arguments.wide_dtype(q.dtype))


def _setup_context(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*args[:5], *outputs)
    ctx.set_materialize_grads(False)
    ctx.options = args[5]


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, q_ends, k_ends, out, lse = ctx.saved_tensors
    dout = out.new_zeros(()).expand_as(out) if dout is None else dout
    return KERNEL(q, k, v, q_ends, k_ends, ctx.options, out, lse, dout, dlse)


def _sharded(*args: Any) -> tuple[Tensor, Tensor]:
    from fusetune_kernels.sharding.attention import sharded_attention

    return sharded_attention(*args)


def _operator(name: str, more: str, results: str, forward: bool) -> Operator:
    return Operator(
        name,
        f"(Tensor q, Tensor k, Tensor v, Tensor? q_ends, Tensor? k_ends, bool causal, float? scale{more}) -> {results}",
        flatten=lambda *args: (*args[:5], *args[5], *args[6:]) if _is_forward(*args) == forward else None,
        unflatten=lambda *flat: (*flat[:5], Options(*flat[5:7]), *flat[7:]),
    )


_OPERATORS = (
    _operator("attention", "", "(Tensor, Tensor)", True),
    _operator(
        "attention_backward", ", Tensor out, Tensor lse, Tensor dout, Tensor? dlse", "(Tensor, Tensor, Tensor)", False
    ),
)

KERNEL = Kernel(
    name="attention",
    summary="Flash attention",
    axes=problems.AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    describe=problems.describe,
    outputs=_outputs,
    reference=lambda problem, *args: _reference(*args),
    setup_context=_setup_context,
    backward=_backward,
    implementations=folders.implementations(
        "attention",
        spaces,
        space=lambda p, device: Space({"backend": sdpa.backends(p, device)}),
        default=lambda p, device: {"backend": sdpa.default_backend(p, device)},
    ),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("attention"),
    presets=presets.PRESETS,
    from_model=presets.from_model,
    hooks=Hooks(_formula, _is_forward, arguments.validate_ends, sdpa.switches, sharded=_sharded, operators=_OPERATORS),
)
