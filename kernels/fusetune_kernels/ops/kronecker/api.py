"""The public factor update."""

from collections.abc import Sequence

import torch
from torch.compiler import is_dynamo_compiling

from fusetune_core.errors import InputError
from fusetune_kernels.ops.kronecker.arguments import weight_of
from fusetune_kernels.ops.kronecker.description import KERNEL
from fusetune_kernels.runtime.tensors import is_traced, require_tensors

Tensor = torch.Tensor


def update_kronecker_factors(kronecker_factor_list: Sequence[Tensor], grad: Tensor, shampoo_beta: float) -> None:
    """In place and without gradients: `L.lerp_(G @ G.T, 1 - β)` and `R.lerp_(G.T @ G, 1 - β)`.

    The products are summed in the factors' dtype, so a bf16 gradient may update fp32 factors. TF32 is used only where
    `torch.get_float32_matmul_precision()` allows it.
    """
    left, right = two_factors(kronecker_factor_list, grad)
    if left.requires_grad or right.requires_grad or grad.requires_grad:
        left, right, grad = left.detach(), right.detach(), grad.detach()
    symbolic = type(shampoo_beta) is not float and isinstance(shampoo_beta, Tensor | torch.SymFloat) and is_traced()
    KERNEL(left, right, grad, 1 - shampoo_beta if symbolic or is_dynamo_compiling() else weight_of(shampoo_beta))


def two_factors(kronecker_factor_list: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
    if len(kronecker_factor_list) != 2:
        raise InputError(f"kronecker_factor_list must hold two factors, L and R, not {len(kronecker_factor_list)}")
    left, right = kronecker_factor_list
    require_tensors(L=left, R=right, grad=grad)
    return left, right
