"""Linear cross-entropy as a `Kernel`.

A mean or a sum has one incoming gradient for all tokens. So forward computes the gradients while it has each chunk's
logits, and backward only scales them: three matmuls, as without chunks. A loss for each token needs the logits again.
"""

from typing import Any

import torch

from fusetune_kernels.backends import folders
from fusetune_kernels.hooks import Hooks, Operator
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.cross_entropy import arguments, presets, problems, reference, spaces
from fusetune_kernels.ops.cross_entropy.arguments import Options, Results
from fusetune_kernels.runtime.tensors import is_plain, is_readable, is_traced, materialized, needs_reference

Tensor = torch.Tensor


def _formula(*args: Any) -> Results:
    arguments.validate(*args)
    if is_readable(args[3]) and not needs_reference([args[3]]):
        arguments.check_targets(*args)
    return reference.linear_cross_entropy(*args)


def _outputs(*args: Any) -> Results:
    arguments.validate(*args)
    (x, _, _, target, grad, options), (has_loss, *has) = args, arguments.present(*args)
    loss = x.new_empty(arguments.loss_shape(target, options), dtype=arguments.loss_dtype(x.dtype)) if has_loss else None
    dtype = arguments.gradient_dtype(x.dtype, grad)
    return loss, *(x.new_empty(t.shape, dtype=dtype) if there else None for t, there in zip(args, has, strict=False))


def _training(options: Options) -> Options:
    return Options(*options[:7], options.reduction != "none")


def _setup_context(ctx: Any, args: tuple[Any, ...], outputs: Results) -> None:
    ctx.save_for_backward(*args[:4], *outputs[1:])
    ctx.mark_non_differentiable(*(each for each in outputs[1:] if each is not None))
    ctx.set_materialize_grads(False)
    ctx.options, ctx.dtype = args[5], args[0].dtype


def _scaled(gradient: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """`gradient * grad` in fp32 or better, and in eager mode without an fp32 copy of a half `gradient`."""
    if is_traced() or needs_reference([gradient, grad]) or not is_plain(grad):
        return (gradient.to(grad.dtype) * grad).to(dtype)
    if gradient.is_cpu:
        return (gradient * grad).to(dtype)
    # A GPU would round a 0-d factor to the other's dtype.
    return torch.mul(gradient, grad.reshape(1), out=torch.empty_like(gradient, dtype=dtype))


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> Results:
    if grad is None:
        return ()
    (x, weight, bias, target, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
    pairs = list(zip(saved, needs, strict=True))
    # A second derivative needs the gradients as functions of the inputs. A graph exported for inference saves none.
    if torch.is_grad_enabled() or any(need and each is None for each, need in pairs):
        return KERNEL(x, weight, bias, target, grad, Options(*ctx.options[:4], *needs))[1:]
    return tuple(_scaled(materialized(each), materialized(grad), ctx.dtype) if need else None for each, need in pairs)


def _sharded(*args: Any) -> Results:
    from fusetune_kernels.sharding.cross_entropy import sharded_cross_entropy

    return sharded_cross_entropy(*args)


_OPERATOR = Operator(
    "linear_cross_entropy",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? grad, SymInt ignore_index, str reduction, "
    "float label_smoothing, float? softcap, bool wants_x, bool wants_weight, bool wants_bias, bool training) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    flatten=lambda *args: (*args[:5], *args[5]),
    unflatten=lambda *flat: (*flat[:5], Options(*flat[5:])),
    present=arguments.present,
)

KERNEL: Kernel = Kernel(
    name="cross_entropy",
    summary="A linear layer and its cross-entropy loss, in chunks of tokens",
    axes=problems.AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    reference=lambda problem, *args: reference.linear_cross_entropy(*args),
    describe=problems.describe,
    outputs=_outputs,
    setup_context=_setup_context,
    backward=_backward,
    implementations=folders.implementations(
        "cross_entropy", spaces, space=spaces.torch_space, default=spaces.torch_default
    ),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=(*folders.sources("cross_entropy"), folders.OPS / "cross_entropy/chunks.py"),
    presets=presets.PRESETS,
    hooks=Hooks(
        _formula,
        differentiable=lambda *args: args[4] is None,
        check_indices=arguments.check_targets,
        sharded=_sharded,
        training=_training,
        operators=(_OPERATOR,),
    ),
)
