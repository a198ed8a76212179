"""Attention as a `Kernel`."""

from typing import Any

import torch

from fusetune_kernels.backends import folders
from fusetune_kernels.hooks import Hooks, Operator
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.attention import arguments, presets, problems, reference, sdpa, spaces
from fusetune_kernels.ops.attention.arguments import Options, Sizes

Tensor = torch.Tensor


def _is_forward(*args: Any) -> bool:
    return len(args) == 7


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
    ctx.save_for_backward(*args[:6], *outputs)
    ctx.set_materialize_grads(False)
    ctx.options = args[6]


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, q_ends, k_ends, key_mask, out, lse = ctx.saved_tensors
    dout = out.new_zeros(()).expand_as(out) if dout is None else dout
    return KERNEL(q, k, v, q_ends, k_ends, key_mask, ctx.options, out, lse, dout, dlse)


def _sharded(*args: Any) -> tuple[Tensor, Tensor]:
    from fusetune_kernels.sharding.attention import sharded_attention

    return sharded_attention(*args)


def _operator(masked: bool, forward: bool) -> Operator:
    """Exported programs name the unmasked operators, so their schemas cannot gain the window and the mask."""
    name = "masked_" * masked + "attention" + ("" if forward else "_backward")
    inputs = "Tensor q, Tensor k, Tensor v, Tensor? q_ends, Tensor? k_ends, "
    inputs += "Tensor? key_mask, bool causal, float? scale, SymInt? window" if masked else "bool causal, float? scale"
    inputs += "" if forward else ", Tensor out, Tensor lse, Tensor dout, Tensor? dlse"

    def flatten(*args: Any) -> tuple[Any, ...] | None:
        if _is_forward(*args) != forward or (args[5] is not None or args[6].window is not None) != masked:
            return None
        return (*args[:6], *args[6], *args[7:]) if masked else (*args[:5], args[6].causal, args[6].scale, *args[7:])

    def unflatten(*flat: Any) -> tuple[Any, ...]:
        if masked:
            return *flat[:6], Options(*flat[6:9]), *flat[9:]
        return *flat[:5], None, Options(*flat[5:7]), *flat[7:]

    return Operator(name, f"({inputs}) -> (Tensor, Tensor{'' if forward else ', Tensor'})", flatten, unflatten)


_OPERATORS = tuple(_operator(masked, forward) for masked in (False, True) for forward in (True, False))

KERNEL = Kernel(
    name="attention",
    summary="Flash attention",
    axes=problems.AXES,
    added_axes=problems.ADDED_AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    describe=problems.describe,
    outputs=_outputs,
    reference=lambda problem, *args: _reference(*args),
    setup_context=_setup_context,
    backward=_backward,
    implementations=folders.implementations("attention", spaces, space=sdpa.space, default=sdpa.default),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("attention"),
    presets=presets.PRESETS,
    from_model=presets.from_model,
    hooks=Hooks(_formula, _is_forward, arguments.validate_ends, sdpa.switches, sharded=_sharded, operators=_OPERATORS),
)
