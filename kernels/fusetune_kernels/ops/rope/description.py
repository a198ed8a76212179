"""RoPE as a `Kernel`."""

from typing import Any

import torch

from fusetune_kernels.backends import folders
from fusetune_kernels.hooks import Hooks, Operator
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.rope import arguments, presets, problems, reference, spaces
from fusetune_kernels.ops.rope.arguments import Options

Tensor = torch.Tensor


def _formula(*args: Any) -> Tensor:
    arguments.validate(*args)
    arguments.validate_positions(*args)
    return reference.rope(*args)


def _outputs(t: Tensor, *rest: Any) -> Tensor:
    arguments.validate(t, *rest)
    return t.new_empty_strided(t.shape, arguments.output_strides(t.shape, rest[-1]))


def _fixed_angles(t: Tensor, table: Tensor, sin: Tensor | None, *rest: Any) -> bool:
    return not (table.requires_grad or (sin is not None and sin.requires_grad))


def _setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*args[1:5])
    ctx.options = args[5]


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    """RoPE is linear in `t`, so each pass is the other's gradient, to any order."""
    order, pairs, batch_first, backward = ctx.options
    return KERNEL(grad, *ctx.saved_tensors, Options(order, pairs, batch_first, not backward))


def _sharded(*args: Any) -> Tensor:
    from fusetune_kernels.sharding.rope import sharded_rope

    return sharded_rope(*args)


_OPERATOR = Operator(
    "rope",
    "(Tensor t, Tensor table, Tensor? sin, Tensor? cu_seqlens, Tensor? offsets, str order, str pairs, "
    "bool batch_first, bool backward) -> Tensor",
    flatten=lambda *args: (*args[:5], *args[5]),
    unflatten=lambda *flat: (*flat[:5], Options(*flat[5:])),
)

KERNEL = Kernel(
    name="rope",
    summary="Rotary position embedding",
    axes=problems.AXES,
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
    hooks=Hooks(_formula, _fixed_angles, arguments.validate_positions, sharded=_sharded, operators=(_OPERATOR,)),
)
