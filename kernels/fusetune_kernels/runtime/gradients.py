"""Gives a launch its gradient: the kernel's own backward pass if it has one, and else that of its reference."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from fusetune_kernels import _torch_compat as compat
from fusetune_kernels.runtime.tensors import materialized, tensors_among

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel, Launch

Tensor = torch.Tensor


def covers(kernel: Kernel, args: tuple[Any, ...]) -> bool:
    """Whether `differentiable` applies. Any other call that needs a gradient runs the reference under autograd."""
    if kernel.mutates:
        return False
    if kernel.hooks.differentiable is not None:
        return kernel.hooks.differentiable(*args)
    return kernel.problem_for(*args).pass_ == "forward"


def differentiable(kernel: Kernel, args: tuple[Any, ...], launch: Launch, replacing_last: bool = False) -> Launch:
    """`launch` as a node of the autograd graph, for calls like this one. They may all take its last argument."""
    setup_context: Callable[..., None]
    if kernel.backward is None:
        setup_context, backward = _save_arguments, lambda ctx, *grads: _through_reference(kernel, ctx, grads)
    else:
        setup_context, backward = kernel.setup_context or _save_arguments, kernel.backward
    if any(t.is_inference() for t in tensors_among(args)):
        setup_context = partial(_saving_copies, setup_context)
    plan = launch, setup_context, backward
    if replacing_last:
        last = args[-1]
        return lambda *args: _apply(*args[:-1], last, plan)
    return lambda *args: _apply(*args, plan)


def _saving_copies(setup_context: Callable[..., None], ctx: Any, args: tuple[Any, ...], outputs: Any) -> None:
    """Autograd refuses to save a tensor that was made under inference_mode, such as a model's cache of angles."""
    copies = (arg.clone() if isinstance(arg, Tensor) and arg.is_inference() else arg for arg in args)
    setup_context(ctx, tuple(copies), outputs)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        args, (launch, setup_context, ctx.gradients) = given[:-1], given[-1]
        outputs = launch(*args)
        setup_context(ctx, args, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found = ctx.gradients(ctx, *grads)
        found = found if isinstance(found, tuple) else (found,)
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))


_apply = compat.unchecked_apply(_Kernel)


def _save_arguments(ctx: Any, args: tuple[Any, ...], outputs: Any) -> None:
    ctx.save_for_backward(*tensors_among(args))
    ctx.constants = {at: arg for at, arg in enumerate(args) if not isinstance(arg, Tensor)}


def _through_reference(kernel: Kernel, ctx: Any, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    """Runs the reference again, and differentiates it."""
    saved, needs, again = iter(ctx.saved_tensors), ctx.needs_input_grad[:-1], torch.is_grad_enabled()
    with torch.enable_grad(), compat.autocast_off():
        args = [ctx.constants[at] if at in ctx.constants else materialized(next(saved)) for at in range(len(needs))]
        # An alias for each argument keeps the gradients apart when one tensor is given twice, or feeds another.
        args = [arg.view_as(arg) if need else arg for arg, need in zip(args, needs, strict=True)]
        outputs = kernel.call_reference(*args)
        outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
        used = [
            (y, materialized(grad)) for y, grad in zip(outputs, grads, strict=True) if y is not None and y.requires_grad
        ]
        if not used:
            return ()
        wanted = [arg for arg, need in zip(args, needs, strict=True) if need]
        ys, cotangents = zip(*used, strict=True)
        found = iter(torch.autograd.grad(ys, wanted, cotangents, create_graph=again, allow_unused=True))
    return tuple(next(found) if need else None for need in needs)
