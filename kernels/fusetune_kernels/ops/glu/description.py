"""The gated activations as a `Kernel`."""

from typing import Any

import torch

from fusetune_kernels.backends import folders
from fusetune_kernels.hooks import Hooks, Operator
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.glu import arguments, presets, problems, reference, spaces

Tensor = torch.Tensor


def _formula(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Any:
    arguments.validate(gate, up, grad, activation, one_dtype=grad is not None)
    return reference.glu(gate, up, grad, activation)


def _outputs(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Any:
    arguments.validate(gate, up, grad, activation)
    out = gate.new_empty_strided(gate.shape, arguments.output_strides(gate.shape))
    return out if grad is None else (out, torch.empty_like(out))


def _is_forward(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> bool:
    return grad is None


def _setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(args[0], args[1])
    ctx.activation = args[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return KERNEL(*ctx.saved_tensors, grad, ctx.activation)


def _sharded(*args: Any) -> Tensor:
    from fusetune_kernels.sharding.glu import sharded_glu

    return sharded_glu(*args)


_OPERATORS = (
    Operator(
        "glu",
        "(Tensor gate, Tensor up, str activation) -> Tensor",
        flatten=lambda gate, up, grad, activation: (gate, up, activation) if grad is None else None,
        unflatten=lambda gate, up, activation: (gate, up, None, activation),
    ),
    Operator(
        "glu_backward",
        "(Tensor gate, Tensor up, Tensor grad, str activation) -> (Tensor, Tensor)",
        flatten=lambda *args: args,
        unflatten=lambda *flat: flat,
    ),
)

KERNEL = Kernel(
    name="glu",
    summary="SwiGLU and GeGLU: an activation of the gate, times up",
    axes=problems.AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    describe=problems.describe,
    outputs=_outputs,
    reference=lambda problem, *args: reference.glu(*args),
    setup_context=_setup_context,
    backward=_backward,
    implementations=folders.implementations("glu", spaces),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("glu"),
    presets=presets.PRESETS,
    from_model=presets.from_model,
    hooks=Hooks(_formula, _is_forward, sharded=_sharded, operators=_OPERATORS),
)
