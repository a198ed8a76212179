"""The arguments of a linear cross-entropy, and their validation.

All implementations take `(x, weight, bias, target, grad, options)` and return `(loss, dx, d_weight, d_bias)`, with None
for what a call does not have. `grad` is None in the forward pass, and the loss's gradient in the backward pass.
"""

import math
from typing import NamedTuple

import torch

from fusetune_core.errors import InputError

Tensor = torch.Tensor
Results = tuple[Tensor | None, ...]

REDUCTIONS = ("mean", "sum", "none")


class Options(NamedTuple):
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    softcap: float | None = None
    wants_x: bool = True  # which gradients to compute, in a call that computes any
    wants_weight: bool = True
    wants_bias: bool = True
    training: bool = False  # forward also returns the gradients of its scalar loss, which backward then only scales


def present(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad: Tensor | None, options: Options
) -> tuple[bool, bool, bool, bool]:
    """Which of the four results a call has."""
    if grad is None and not options.training:
        return True, False, False, False
    return grad is None, options.wants_x, options.wants_weight, options.wants_bias and bias is not None


def loss_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def gradient_dtype(dtype: torch.dtype, grad: Tensor | None) -> torch.dtype:
    """Forward does not know the loss scale, without which fp16 cannot hold the gradients."""
    return torch.float32 if dtype == torch.float16 and grad is None else dtype


def loss_shape(target: Tensor, options: Options) -> tuple[int, ...]:
    return tuple(target.shape) if options.reduction == "none" else ()


def validate_options(options: Options) -> None:
    if options.reduction not in REDUCTIONS:
        raise InputError(f"reduction must be 'mean', 'sum' or 'none', not {options.reduction!r:.50}")
    if not 0 <= options.label_smoothing <= 1:
        raise InputError(f"label_smoothing must be from 0 to 1, not {options.label_smoothing}")
    if options.softcap is not None and not 0 < options.softcap < math.inf:
        raise InputError(f"softcap must be a positive, finite number or None, not {options.softcap}")
    if not -(2**63) <= options.ignore_index < 2**63:
        raise InputError(f"ignore_index must fit 64 bits, not {options.ignore_index}")


def validate(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad: Tensor | None, options: Options
) -> None:
    validate_options(options)
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise InputError(f"x must be an fp32, bf16, fp16 or fp64 tensor, not {x.dtype}")
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise InputError(f"weight must be (vocabulary, hidden) with at least one class, not {tuple(weight.shape)}")
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise InputError(
            f"x must be (..., {weight.shape[1]}) for a weight of {tuple(weight.shape)}, not {tuple(x.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"bias must be {tuple(weight.shape[:1])}, not {tuple(bias.shape)}")
    if target.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
        raise InputError(f"target must hold class indices as integers, not {target.dtype}")
    if target.shape != x.shape[:-1]:
        raise InputError(
            f"target must be {tuple(x.shape[:-1])} for an x of {tuple(x.shape)}, not {tuple(target.shape)}"
        )
    for name, t in (("weight", weight), ("bias", bias)):
        if t is not None and t.dtype != x.dtype:
            raise InputError(f"{name} is {t.dtype} but x is {x.dtype}")
    for name, t in (("weight", weight), ("bias", bias), ("target", target), ("the loss's gradient", grad)):
        if t is not None and t.device != x.device:
            raise InputError(f"{name} is on {t.device} but x is on {x.device}")
    if grad is not None and grad.shape != loss_shape(target, options):
        raise InputError(f"the loss's gradient must be {loss_shape(target, options)}, not {tuple(grad.shape)}")
    if options.training and options.reduction == "none":
        raise InputError("only a scalar loss can have its gradients computed in the forward pass")


def out_of_range(classes: Tensor, vocabulary: int, options: Options) -> Tensor:
    """Which of these int64 targets are neither a class nor ignored."""
    return ((classes < 0) | (classes >= vocabulary)) & (classes != options.ignore_index)


def check_targets(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad: Tensor | None, options: Options
) -> None:
    wrong = out_of_range(target.long(), len(weight), options)
    if wrong.any():
        raise InputError(
            f"target {int(target[wrong][0])} is out of range: the classes are 0 to {len(weight) - 1}, "
            f"and ignore_index is {options.ignore_index}"
        )
