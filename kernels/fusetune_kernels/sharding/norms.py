"""The norms on DTensors. The output is split as the input is, and activations never travel.

Where a mesh axis splits the rows, each rank runs the tuned kernel on its own, and the weight's gradient is `Partial`.
Where it splits the normalised axes, ranks exchange a few numbers a row, and the weight's gradient is split too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fusetune_kernels._torch_compat import functional_collectives
from fusetune_kernels.ops.norm import reference
from fusetune_kernels.ops.norm.arguments import Options, contiguous_strides, validate, working_dtype
from fusetune_kernels.sharding.pieces import distributed, in_chunks, joined, leader, placed, split_axis, summed_over

Tensor = torch.Tensor

collectives = functional_collectives()
_all_gather = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)  # renamed in torch 2.13


def sharded_norm(local_norm: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """Takes the forward pass's arguments. `local_norm` takes them as plain tensors."""
    validate(*args)
    x, weight, bias, residual, _, _, options = args
    options = options._replace(shape=tuple(x.shape[-len(options.shape) :]))  # they may have been NumPy's integers
    x = leader("x", x, weight=weight, bias=bias, residual=residual)
    mesh, lead = x.device_mesh, x.dim() - len(options.shape)
    placements, within = [], {}  # `within`: for a mesh axis, the axis of the weight that it splits
    for mesh_axis, placement in enumerate(x.placements):
        axis = split_axis(placement, x.dim())
        placements.append(placement if axis is not None and (axis < lead or in_chunks(placement)) else Replicate())
        if axis is not None and axis >= lead and in_chunks(placement) and mesh.size(mesh_axis) > 1:
            within[mesh_axis] = axis - lead
    x = placed(x, placements)
    local = x.to_local()
    added = None if residual is None else placed(distributed(residual, mesh), placements).to_local()
    weight, bias = (None if each is None else _parameter(each, mesh, placements, within) for each in (weight, bias))
    if within:
        summed = local if added is None else local + added
        out = _SplitRows.apply(summed, weight, bias, options, mesh, tuple(within))
        total = None if added is None else summed.contiguous()
    else:
        out, total, _ = local_norm(local, weight, bias, added, None, None, options)
    strides = contiguous_strides(x.shape)
    return joined(out, x, strides), None if total is None else joined(total, x, strides), None


def _parameter(given: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], within: dict[int, int]) -> Tensor:
    """The part of a weight or bias that this rank's piece of x meets."""
    parameter = distributed(given, mesh)
    wanted = tuple(Shard(within[i]) if i in within else Replicate() for i in range(mesh.ndim))
    gradient = tuple(wanted[i] if i in within else each for i, each in enumerate(summed_over(placements)))
    if parameter.placements != wanted:
        parameter = placed(parameter, [Replicate()] * mesh.ndim)
    if parameter.placements == wanted:
        return parameter.to_local(grad_placements=gradient)
    return _Slice.apply(parameter, wanted, gradient)


class _Slice(torch.autograd.Function):
    """This rank's slice of a replicated parameter. `redistribute` would gather the gradient's slices again."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, wanted: Any, gradient: Any) -> Tensor:
        ctx.mesh, ctx.gradient, ctx.shape = parameter.device_mesh, gradient, parameter.shape
        return parameter.redistribute(placements=wanted).to_local()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        shape, stride = ctx.shape, contiguous_strides(ctx.shape)
        return DTensor.from_local(grads[0], ctx.mesh, ctx.gradient, shape=shape, stride=stride), None, None


def _whole_row_moments(x: Tensor, options: Options, mesh: DeviceMesh, mesh_axes: Sequence[int]) -> reference.Moments:
    """Merges each rank's count, mean and squared deviations, in rank order, so that all ranks get the same bits."""
    wide, axes = x.to(working_dtype(x)), reference.normalized_axes(options)
    held, sums = math.prod(x.shape[axes[0] :]), wide.sum(axes, keepdim=True)
    count, mean = torch.full_like(sums, held), sums / max(held, 1) if options.centered else torch.zeros_like(sums)
    spread = (wide - mean).square().sum(axes, keepdim=True)
    for mesh_axis in mesh_axes:
        gathered = _all_gather(torch.stack((count, mean, spread))[None], 0, (mesh, mesh_axis))
        counts, means, spreads = collectives.wait_tensor(gathered).unbind(1)
        count = counts.sum(0)
        mean = means[0] + (counts * (means - means[0])).sum(0) / count.clamp(min=1)  # the first piece is the fullest
        spread = (spreads + counts * (means - mean) * (means - mean)).sum(0)
    return mean if options.centered else None, torch.rsqrt(spread / count + options.eps)


class _SplitRows(torch.autograd.Function):
    """A norm whose rows are spread over ranks: one collective a pass for each mesh axis that splits them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, options: Options, mesh: DeviceMesh, mesh_axes: Any
    ) -> Tensor:
        found = _whole_row_moments(x, options, mesh, mesh_axes)
        ctx.save_for_backward(x, weight, bias, *found)
        ctx.options, ctx.mesh, ctx.mesh_axes = options, mesh, mesh_axes
        return reference.forward(x, weight, bias, found, options).contiguous()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a norm that is sharded within its normalised axes has no second derivative")
        x, weight, bias, mean, rstd = ctx.saved_tensors
        options = ctx.options._replace(training=ctx.needs_input_grad[1] or ctx.needs_input_grad[2])

        def row_means(terms: list[Tensor]) -> list[Tensor]:
            sums = torch.stack([each.sum(reference.normalized_axes(options), keepdim=True) for each in terms])
            for mesh_axis in ctx.mesh_axes:
                sums = collectives.wait_tensor(collectives.all_reduce(sums, "sum", (ctx.mesh, mesh_axis)))
            return list(sums / math.prod(options.shape))

        return *reference.backward(x, weight, bias, None, grads[0], (mean, rstd), options, row_means), None, None, None
