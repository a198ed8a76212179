"""The `torch` candidate: matmul and `lerp_`."""

from functools import partial

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels._torch_compat import autocast_off
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.kronecker import reference

Tensor = torch.Tensor


def _from_halves(left: Tensor, right: Tensor, grad: Tensor, weight: float) -> None:
    """The tensor cores multiply a half gradient as it is, and sum in fp32."""
    if grad.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        reference.update(left, right, grad, weight, tf32=False)  # PyTorch refuses an fp32 result under that setting
        return
    with torch.no_grad(), autocast_off():
        left.lerp_(torch.mm(grad, grad.T, out_dtype=torch.float32), weight)
        right.lerp_(torch.mm(grad.T, grad, out_dtype=torch.float32), weight)


def prepare(problem: Problem, params: Params, left: Tensor, right: Tensor, grad: Tensor, weight: float) -> Launch:
    halves = grad.dtype in (torch.bfloat16, torch.float16) and left.dtype == torch.float32 and grad.numel() > 0
    # PyTorch has `out_dtype` only on a GPU, and for bf16 only from Ampere on.
    if halves and grad.is_cuda and torch.cuda.get_device_capability(grad.device) >= (8, 0):
        return _from_halves
    return partial(reference.update, tf32=problem["tf32"])
