"""Picks the cheapest correct way for a call. A registered operator alone costs more than a one-token kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from fusetune_kernels._torch_compat import jit_tracing
from fusetune_kernels.runtime import dispatch, gradients, operators, shortcuts
from fusetune_kernels.runtime.tensors import (
    is_lazy,
    is_plain,
    is_traced,
    materialized,
    needs_gradient,
    needs_reference,
    tensors_among,
)

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel, Launch


def route(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    """Makes a call that the shortcut did not recognise."""
    tensors = tensors_among(args)
    if not tensors:
        raise TypeError(f"{kernel.name} needs a tensor among its arguments")
    # Asking for the class would import `torch.distributed.tensor`, which most jobs never need.
    if kernel.hooks.sharded is not None and any(hasattr(t, "device_mesh") for t in tensors):
        return kernel.hooks.sharded(kernel, *args)
    if torch.compiler.is_dynamo_compiling():  # the operator makes the other choices, out of Dynamo's sight
        return operators.call(kernel, _for_training(kernel, args) if needs_gradient(tensors) else args)

    if any(map(is_lazy, tensors)):
        dense = [arg if at in kernel.mutates else materialized(arg) for at, arg in enumerate(args)]
        return kernel.call_reference(*dense) if any(map(is_lazy, kernel.updated(*args))) else kernel(*dense)
    if needs_reference(tensors) or (tensors[0].is_meta and not kernel.built_in):
        return kernel.call_reference(*args)
    with_gradient = needs_gradient(tensors)
    if with_gradient and not is_traced() and not gradients.covers(kernel, args):
        return kernel.call_reference(*args)
    # torch.jit.trace traces a second time under no_grad, and wants the same graph.
    training = with_gradient or (jit_tracing() and any(t.requires_grad for t in tensors))
    given, args = args, _for_training(kernel, args) if training else args
    if is_traced() or not all(map(is_plain, tensors)):
        return kernel.call_reference(*args) if torch.onnx.is_in_onnx_export() else operators.call(kernel, args)

    def finished(launch: Launch) -> Launch:
        if not with_gradient:
            return launch
        return gradients.differentiable(kernel, args, launch, replacing_last=args is not given)

    known, key = shortcuts.known, dispatch.key_of(kernel, args)
    result = finished(lambda *args: dispatch.run(kernel, key, args))(*args)
    if prepared := dispatch.prepared.get(key):
        if len(known) >= shortcuts.MAX_KERNELS:
            known.clear()
        shortcut = known.get(kernel) or known.setdefault(kernel, shortcuts.Shortcut(kernel, route))
        shortcut.remember(given, finished(prepared.launch), prepared.call)
    return result


def _for_training(kernel: Kernel, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if kernel.hooks.training is None or not gradients.covers(kernel, args):
        return args
    return *args[:-1], kernel.hooks.training(args[-1])
