"""RoPE as a `Kernel`."""

from typing import Any

import torch

from fusetune_kernels.backends import folders
from fusetune_kernels.hooks import Hooks, Operator
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.rope import arguments, presets, problems, reference, spaces
from fusetune_kernels.ops.rope.arguments import Options

Tensor = torch.Tensor


def _formula(*args: Any) -> Any:
    arguments.validate(*args)
    arguments.validate_positions(*args)
    return reference.rope(*args)


def _outputs(*args: Any) -> Any:
    arguments.validate(*args)
    outputs = [t.new_empty_strided(t.shape, arguments.output_strides(t.shape, args[5])) for t in (args[0], *args[6:])]
    return tuple(outputs) if args[6:] else outputs[0]


def _fixed_angles(t: Tensor, table: Tensor, sin: Tensor | None, *rest: Any) -> bool:
    return not (table.requires_grad or (sin is not None and sin.requires_grad))


def _setup_context(ctx: Any, args: tuple[Any, ...], outputs: Any) -> None:
    ctx.save_for_backward(*args[1:5])
    ctx.options = args[5]


def _backward(ctx: Any, grad: Tensor, k_grad: Tensor | None = None) -> Any:
    """RoPE is linear in `t`, so each pass is the other's gradient, to any order."""
    order, pairs, batch_first, backward = ctx.options
    options = Options(order, pairs, batch_first, not backward)
    if k_grad is None:
        return KERNEL(grad, *ctx.saved_tensors, options)
    d_t, d_k = KERNEL(grad, *ctx.saved_tensors, options, k_grad)
    return d_t, None, None, None, None, None, d_k


def _sharded(kernel: Kernel, *args: Any) -> Any:
    from fusetune_kernels.sharding.rope import sharded_rope

    if args[6:]:  # each has its own placements, and may be no DTensor
        return kernel(*args[:6]), kernel(args[6], *args[1:6])
    return sharded_rope(kernel, *args)


_OPERATOR = Operator(
    "rope",
    "(Tensor t, Tensor table, Tensor? sin, Tensor? cu_seqlens, Tensor? offsets, str order, str pairs, "
    "bool batch_first, bool backward) -> Tensor",
    flatten=lambda *args: (*args[:5], *args[5]) if len(args) == 6 else None,
    unflatten=lambda *flat: (*flat[:5], Options(*flat[5:])),
)
_PAIR_OPERATOR = Operator(
    "rope_pair",
    "(Tensor q, Tensor k, Tensor table, Tensor? sin, Tensor? cu_seqlens, Tensor? offsets, str order, str pairs, "
    "bool batch_first, bool backward) -> (Tensor, Tensor)",
    flatten=lambda *args: (args[0], args[6], *args[1:5], *args[5]),
    unflatten=lambda q, k, *flat: (q, *flat[:4], Options(*flat[4:]), k),
)

KERNEL = Kernel(
    name="rope",
    summary="Rotary position embedding",
    axes=problems.AXES,
    added_axes=("key_heads",),
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    describe=problems.describe,
    outputs=_outputs,
    reference=lambda problem, *args: reference.rope(*args),
    compare=lambda actual, expected: torch.testing.assert_close(actual, expected),
    setup_context=_setup_context,
    backward=_backward,
    implementations=folders.implementations("rope", spaces),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("rope"),
    presets=presets.PRESETS,
    from_model=presets.from_model,
    hooks=Hooks(
        _formula, _fixed_angles, arguments.validate_positions, sharded=_sharded, operators=(_OPERATOR, _PAIR_OPERATOR)
    ),
)
