"""The Kronecker factor update as a `Kernel`."""

from typing import Any

import torch

from fusetune_kernels.backends import folders
from fusetune_kernels.hooks import Hooks, Operator
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.kronecker import arguments, presets, problems, reference, spaces
from fusetune_kernels.runtime.devices import tf32_allowed
from fusetune_kernels.runtime.tensors import is_readable


def _formula(*args: Any) -> None:
    arguments.validate(*args)
    reference.update(*args, tf32=tf32_allowed())


# β goes in a tensor, or torch.compile would build a graph for each value.
_OPERATOR = Operator(
    "update_kronecker_factors",
    "(Tensor(a0!) left, Tensor(a1!) right, Tensor grad, Tensor beta) -> ()",
    flatten=lambda *args: (*args[:3], torch.ones((), dtype=torch.float64, device="cpu") * (1 - args[3])),
    unflatten=lambda *flat: (*flat[:3], arguments.weight_of(flat[3]) if is_readable(flat[3]) else 1 - flat[3]),
)

KERNEL = Kernel(
    name="kronecker",
    summary="SOAP's moving averages of G @ G.T and G.T @ G",
    axes=problems.AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    reference=lambda problem, *args: reference.update(*args, tf32=problem["tf32"]),
    describe=problems.describe,
    outputs=arguments.validate,
    mutates=(0, 1),
    implementations=folders.implementations("kronecker", spaces),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("kronecker"),
    presets=presets.PRESETS,
    hooks=Hooks(_formula, settings=tf32_allowed, varying=(3,), operators=(_OPERATOR,)),
)
