"""Linear cross-entropy on DTensors: each rank takes its own tokens through the whole head."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from fusetune_kernels.backends.layouts import dense_strides
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.ops.cross_entropy.arguments import Options, Results, validate
from fusetune_kernels.sharding.pieces import distributed, in_chunks, joined, leader, placed, split_axis, summed_over

Tensor = torch.Tensor


def sharded_cross_entropy(
    kernel: Kernel, x: Any, weight: Tensor, bias: Tensor | None, target: Tensor, grad: None, options: Options
) -> Results:
    """Token axes stay sharded, and any other is gathered. A mean or a sum takes one all-reduce, of two numbers."""
    x = leader("x", x, weight=weight, bias=bias, target=target)
    validate(x, weight, bias, target, grad, options)
    mesh, whole = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    axes = [split_axis(each, x.ndim) if in_chunks(each) else None for each in x.placements]
    by_token = [Replicate() if axis is None or axis == x.ndim - 1 else Shard(axis) for axis in axes]
    partial = summed_over(by_token)

    def local(parameter: Tensor | None) -> Tensor | None:
        if parameter is None:
            return None
        return placed(distributed(parameter, mesh), whole).to_local(grad_placements=partial)

    targets = placed(distributed(target, mesh), by_token)
    classes, reduction = targets.to_local(), "none" if options.reduction == "none" else "sum"
    rows = placed(x, by_token).to_local()
    loss = kernel(rows, local(weight), local(bias), classes, None, Options(options[0], reduction, *options[2:]))[0]
    if reduction == "none":
        return joined(loss, targets, dense_strides(target.shape, range(target.ndim))), None, None, None
    own = torch.stack((loss, (classes.long() != options.ignore_index).sum().to(loss.dtype)))
    total, count = placed(DTensor.from_local(own, mesh, partial, run_check=False), whole).to_local().unbind()
    if options.reduction == "mean":  # with no token left it is NaN, and the gradients are still zeros
        total = torch.where(count > 0, total / count.detach().clamp(min=1), torch.nan)
    return DTensor.from_local(total, mesh, whole, run_check=False), None, None, None
