"""The public attention function."""

import math
from typing import Any

import torch

from fusetune_core.errors import InputError
from fusetune_kernels._torch_compat import autocasting
from fusetune_kernels.ops.attention.arguments import Options
from fusetune_kernels.ops.attention.description import KERNEL
from fusetune_kernels.runtime.tensors import real_number, require_tensors

Tensor = torch.Tensor

_FULL, _CAUSAL = Options(False), Options(True)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Any:
    """softmax(scale · q kᵀ) v, for q (batch, sq, heads, d), k (batch, sk, kv heads, d) and v (batch, sk, kv heads, dv).

    Returns `out`, (batch, sq, heads, dv), and with `return_lse` also the fp32 log of each softmax's denominator,
    (batch, heads, sq). Both are contiguous and differentiable. `scale` is 1/√d unless given. The `causal` mask aligns
    the last query with the last key; a query that sees no key gives zeros and an `lse` of -inf.

    With `cu_seqlens` the tensors hold packed sequences that start at its entries, and have no batch axis or a batch
    of 1. `cu_seqlens_k` divides k and v if their lengths differ from q's. Tokens after the last entry are padding.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        require_tensors(q=q, k=k, v=v)
    options = (_CAUSAL if causal else _FULL) if scale is None else Options(bool(causal), _finite(scale))
    if autocasting():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if cu_seqlens is None:
        both = KERNEL(q, k, v, None, cu_seqlens_k, options)
        return both if return_lse else both[0]
    k_ends = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    require_tensors(cu_seqlens=cu_seqlens, cu_seqlens_k=k_ends)
    if cu_seqlens_k is None and q.dim() == k.dim() >= 3 and q.shape[-3] != k.shape[-3]:
        raise InputError(f"q has {q.shape[-3]} tokens but k has {k.shape[-3]}, so cu_seqlens_k must be given too")
    if q.dim() == k.dim() == v.dim() == 3:
        out, lse = KERNEL(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), cu_seqlens, k_ends, options)
        out, lse = out.squeeze(0), lse.squeeze(0)
    else:
        out, lse = KERNEL(q, k, v, cu_seqlens, k_ends, options)
    return (out, lse) if return_lse else out


def _finite(scale: Any) -> float:
    scale = real_number("scale", scale)
    if not -math.inf < scale < math.inf:
        raise InputError(f"scale must be a finite number, not {scale!r}")
    return scale


def _autocast(t: Tensor) -> Tensor:
    kind = t.device.type
    eligible = t.is_floating_point() and t.dtype != torch.float64 and torch.amp.is_autocast_available(kind)
    return t.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else t
