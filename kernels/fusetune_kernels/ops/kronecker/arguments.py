"""Validates a factor update. All implementations take `(left, right, grad, weight)`, where `weight` is 1 - β."""

import struct
from typing import Any

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.runtime.tensors import real_number

_FLOAT = struct.Struct("f")


def weight_of(beta: Any) -> float:
    if type(beta) is not float:
        beta = float(beta) if isinstance(beta, torch.Tensor) else real_number("shampoo_beta", beta)
    if not abs(beta) < 1e30:
        raise InputError(f"shampoo_beta must be a finite number, not {beta}")
    return 1 - beta


def validate(left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: Any) -> None:
    if grad.dim() != 2:
        raise InputError(f"grad must be a matrix, not {tuple(grad.shape)}")
    if not grad.is_floating_point():
        raise InputError(f"grad must be a floating-point tensor, not {grad.dtype}")
    for index, (factor, size) in enumerate(zip((left, right), grad.shape, strict=True)):
        name = f"kronecker_factor_list[{index}]"
        if factor.shape != (size, size):
            raise InputError(
                f"{name} must be {(size, size)} for a grad of {tuple(grad.shape)}, not {tuple(factor.shape)}"
            )
        if factor.device != grad.device:
            raise InputError(f"{name} is on {factor.device} but grad is on {grad.device}")
        if factor.dtype != torch.promote_types(factor.dtype, grad.dtype):
            raise InputError(f"{name} is {factor.dtype}, which cannot hold the values of a {grad.dtype} grad")
        if size > 1 and 0 in factor.stride():
            raise InputError(f"{name} is expanded (strides {factor.stride()}), so it cannot be updated in place")
    if left.dtype != right.dtype:
        raise InputError(f"the factors must have one dtype, not {left.dtype} and {right.dtype}")


def lerp_terms(weight: float) -> tuple[float, bool]:
    """`torch.lerp` is `fma(coefficient, end - start, end if from_end else start)`, with a float32 weight."""
    rounded = _FLOAT.unpack(_FLOAT.pack(weight))[0]
    return (rounded, False) if abs(rounded) < 0.5 else (rounded - 1, True)
