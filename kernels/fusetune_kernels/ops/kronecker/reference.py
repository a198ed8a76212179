"""The factor update in plain PyTorch. It defines the result."""

import torch

from fusetune_kernels._torch_compat import autocast_off
from fusetune_kernels.runtime.devices import tf32_allowed


def update(left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: float, *, tf32: bool) -> None:
    """The process's setting is changed only while a sweep measures the other one. TF32 holds half values exactly."""
    differs = grad.dtype == torch.float32 and tf32 != tf32_allowed()
    before = torch.backends.cuda.matmul.fp32_precision if differs else None
    if before is not None:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        with torch.no_grad(), autocast_off():
            grad = grad.to(left.dtype)
            left.lerp_(grad @ grad.T, weight)
            right.lerp_(grad.T @ grad, weight)
    finally:
        if before is not None:
            torch.backends.cuda.matmul.fp32_precision = before
