"""The public linear cross-entropy."""

import operator
from typing import Any

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.ops.cross_entropy.arguments import Options, validate_options
from fusetune_kernels.ops.cross_entropy.description import KERNEL
from fusetune_kernels.runtime.tensors import real_number, require_tensors

Tensor = torch.Tensor


def fused_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target)`, with the logits of one chunk of tokens at a time.

    `x` is (..., hidden), `weight` is (vocabulary, hidden), and `target` holds a class for each row of `x`. With
    `softcap`, the logits first become `softcap * tanh(logits / softcap)`. The loss is fp32, or fp64 for fp64 inputs.
    """
    require_tensors(x=x, weight=weight, target=target)
    if bias is not None:
        require_tensors(bias=bias)
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        x, weight, bias = _autocast(x, kind), _autocast(weight, kind), _autocast(bias, kind)
    options = Options(
        _whole(ignore_index),
        reduction,
        real_number("label_smoothing", label_smoothing),
        None if softcap is None else real_number("softcap", softcap),
        x.requires_grad,
        weight.requires_grad,
        bias is not None and bias.requires_grad,
        False,
    )
    validate_options(options)
    return KERNEL(x, weight, bias, target, None, options)[0]


def _autocast(t: Any, kind: str) -> Any:
    """As autocast treats an argument of `F.linear`."""
    eligible = t is not None and t.is_floating_point() and t.dtype != torch.float64
    return t.to(torch.get_autocast_dtype(kind)) if eligible else t


def _whole(ignore_index: Any) -> int:
    try:
        return operator.index(ignore_index)
    except TypeError:
        raise InputError(f"ignore_index must be a whole number, not {ignore_index!r:.50}") from None
