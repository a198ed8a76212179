"""RMSNorm and LayerNorm as `Kernel`s. They are one computation, and LayerNorm subtracts the mean."""

from functools import partial
from typing import Any

import torch

from fusetune_core.axes import Axis
from fusetune_kernels.backends import folders
from fusetune_kernels.hooks import Hooks, Operator
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.norm import arguments, presets, problems, reference, spaces
from fusetune_kernels.ops.norm.arguments import Options

Tensor = torch.Tensor


def _is_forward(*args: Any) -> bool:
    return args[4] is None


def _formula(*args: Any) -> tuple[Any, ...]:
    arguments.validate(*args)
    x, weight, bias, added, grad, _, options = args
    if grad is None:
        return reference.norm(*args)
    # A second derivative needs the statistics as functions of x.
    return reference.backward(x, weight, bias, added, grad, reference.moments(x, options), options)


def _present(x: Tensor, weight: Any, bias: Any, added: Any, grad: Any, stats: Any, options: Options) -> Any:
    if grad is None:
        return True, added is not None, options.training
    return True, options.training and weight is not None, options.training and bias is not None


def _outputs(*args: Any) -> tuple[Any, ...]:
    arguments.validate(*args)
    (x, weight, _, _, grad, _, options), present = args, _present(*args)
    if grad is not None:
        return tuple(t.new_empty(t.shape) if there else None for t, there in zip(args, present, strict=False))
    dtype = arguments.output_dtype(x.dtype, None if weight is None else weight.dtype, options.rounding)
    stats = x.new_empty(arguments.stats_shape(x, options), dtype=arguments.working_dtype(x)) if present[2] else None
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape) if present[1] else None, stats


def _training(options: Options) -> Options:
    return Options(*options[:4], True)


def _setup_context(ctx: Any, args: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
    _, total, stats = outputs
    ctx.save_for_backward(args[0] if total is None else total, args[1], args[2], stats)
    ctx.set_materialize_grads(False)
    ctx.options = args[6]
    if stats is not None:
        ctx.mark_non_differentiable(stats)


def _backward(ctx: Any, grad: Tensor | None, added: Tensor | None, _: None) -> tuple[Any, ...]:
    """Returns the gradients of x, weight, bias and the residual, from those of the output and the sum."""
    (x, weight, bias, stats), needs, options = ctx.saved_tensors, ctx.needs_input_grad, ctx.options
    if options.training != (needs[1] or needs[2]):
        options = options._replace(training=not options.training)
    if grad is None:
        dx, d_weight, d_bias = added, None, None
    else:
        # A graph that was exported for inference saves no statistics.
        stats = reference.pack(x, reference.moments(x, options), options) if stats is None else stats
        kernel = LAYER_NORM if options.centered else RMS_NORM
        dx, d_weight, d_bias = kernel(x, weight, bias, added, grad, stats, options)
    return dx, d_weight if needs[1] else None, d_bias if needs[2] else None, dx if needs[3] else None


def _sharded(*args: Any) -> tuple[Any, ...]:
    from fusetune_kernels.sharding.norms import sharded_norm

    return sharded_norm(*args)


def _operator(name: str, tensors: str, forward: bool, centered: bool) -> Operator:
    def flatten(*args: Any) -> tuple[Any, ...] | None:
        if _is_forward(*args) != forward:
            return None
        options = args[6]
        arguments.validate_shape(args[0], args[1], options)  # the operator takes only the number of axes
        return *args[: 4 if forward else 6], len(options.shape), options.eps, options.rounding, options.training

    def unflatten(*flat: Any) -> tuple[Any, ...]:
        given = (None, None) if forward else flat[4:6]
        return *flat[:4], *given, Options(centered, tuple(flat[0].shape[-flat[-4] :]), *flat[-3:])

    schema = f"(Tensor x, Tensor? weight, Tensor? bias, {tensors}, SymInt axes, float eps, str rounding, bool training)"
    return Operator(name, f"{schema} -> (Tensor, Tensor, Tensor)", flatten, unflatten, _present)


def _hooks(name: str, centered: bool) -> Hooks:
    operators = (
        _operator(name, "Tensor? residual", True, centered),
        _operator(f"{name}_backward", "Tensor? added, Tensor grad, Tensor stats", False, centered),
    )
    return Hooks(_formula, _is_forward, sharded=_sharded, training=_training, operators=operators)


_norm = partial(
    Kernel,
    added_axes=problems.ADDED_AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    describe=problems.describe,
    outputs=_outputs,
    reference=lambda problem, *args: reference.norm(*args),
    setup_context=_setup_context,
    backward=_backward,
    implementations=folders.implementations("norm", spaces),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("norm"),
)

RMS_NORM: Kernel = _norm(
    name="rms_norm",
    summary="Root-mean-square normalisation",
    axes=(
        *problems.AXES,
        Axis("rounding", "once", "option", arguments.ROUNDINGS, "where the result is rounded, which differs by model"),
        Axis("residual", False, "option", help="add a residual first, and return the sum too"),
    ),
    presets=presets.RMS_NORM,
    from_model=presets.rms_norm_of,
    hooks=_hooks("rms_norm", centered=False),
)

LAYER_NORM: Kernel = _norm(
    name="layer_norm",
    summary="Layer normalisation",
    axes=(*problems.AXES, Axis("bias", "same", "option", problems.PARAMETER_DTYPES, "the bias's dtype")),
    presets=presets.LAYER_NORM,
    from_model=presets.layer_norm_of,
    hooks=_hooks("layer_norm", centered=True),
)
