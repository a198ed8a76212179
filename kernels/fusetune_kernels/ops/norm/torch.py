"""The `torch` candidate: PyTorch's own operator where it has one for the call, and else the reference."""

from typing import Any

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels._torch_compat import aten_operator
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.norm import reference
from fusetune_kernels.ops.norm.arguments import Options, contiguous_strides, working_dtype

Tensor = torch.Tensor


def _rms_norm(
    x: Tensor, weight: Any, bias: Any, added: Any, grad: Any, stats: Any, options: Options
) -> tuple[Any, ...]:
    if grad is not None:
        wanted, rstd = (
            [True, options.training and weight is not None],
            reference.unpack(x, stats.contiguous(), options)[1],
        )
        dx, d_weight = aten_operator("fused_rms_norm_backward")(grad, x, options.shape, rstd, weight, wanted)
        return dx if added is None else dx + added, d_weight if wanted[1] else None, None
    total = None if added is None else x + added
    x = x if total is None else total
    if not options.training:
        return torch.rms_norm(x, options.shape, weight, options.eps), total, None
    out, rstd = aten_operator("fused_rms_norm")(x, options.shape, weight, options.eps)
    return out, total, rstd.reshape(1, -1).to(working_dtype(x))


def _for_layer_norm(x: Tensor, weight: Any, bias: Any, options: Options) -> tuple[Any, Any]:
    """On the CPU, the operator keeps its statistics in a half dtype unless its weight is fp32."""
    if not x.is_cpu or x.dtype.itemsize > 2:
        return weight, bias
    weight = x.new_ones(options.shape, dtype=torch.float32) if weight is None else weight.float()
    return weight, None if bias is None else bias.float()


def _layer_norm(
    x: Tensor, weight: Any, bias: Any, added: Any, grad: Any, stats: Any, options: Options
) -> tuple[Any, ...]:
    if grad is None and not options.training:
        return torch.layer_norm(x, options.shape, weight, bias, options.eps), None, None
    wide = _for_layer_norm(x, weight, bias, options)
    if grad is None:
        out, mean, rstd = torch.native_layer_norm(x, options.shape, *wide, options.eps)
        return out, None, reference.pack(x, (mean, rstd), options).to(working_dtype(x))
    wanted = [True, options.training and weight is not None, options.training and bias is not None]
    found = reference.unpack(x, stats.contiguous(), options)  # the operator ignores their strides
    # The CPU operator sums the weight's gradient in the dtype of x, which leaves few digits of a half one.
    given = (grad.float(), x.float()) if x.is_cpu and x.dtype.itemsize == 2 and any(wanted[1:]) else (grad, x)
    dx, *rest = torch.ops.aten.native_layer_norm_backward.default(*given, options.shape, *found, *wide, wanted)
    d_weight, d_bias = rest[0].to(weight.dtype) if wanted[1] else None, rest[1].to(bias.dtype) if wanted[2] else None
    return dx.to(x.dtype), d_weight, d_bias


def _dense(result: Tensor) -> Tensor:
    return result.contiguous().as_strided(result.shape, contiguous_strides(result.shape)).detach()


def launch_for(x: Tensor, operator: Launch | None = None) -> Launch:
    """The reference stands in for a missing operator, and for any on an empty tensor or an unusual device."""
    compute = operator if operator and x.numel() and (x.is_cpu or x.is_cuda) else reference.norm
    strides = contiguous_strides(x.shape)

    def launch(*args: Any) -> tuple[Any, ...]:
        first, second, third = compute(*args)
        if first.stride() != strides:
            first = _dense(first)
        return first, None if second is None else _dense(second), None if third is None else _dense(third)

    return launch


def prepare(problem: Problem, params: Params, *args: Any) -> Launch:
    x, weight, bias, _, grad, _, options = args
    dtypes = {each.dtype for each in (weight, bias) if each is not None}
    if options.centered:
        mixed = x.is_cpu and x.dtype.itemsize == 2 and dtypes == {torch.float32}
        return launch_for(x, _layer_norm if dtypes <= {x.dtype} or mixed else None)
    same = options.rounding == "once" and dtypes <= {x.dtype}
    return launch_for(x, _rms_norm if same and (x.is_cuda or grad is None) else None)
