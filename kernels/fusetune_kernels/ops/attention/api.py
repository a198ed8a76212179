"""The public attention function."""

import math
import operator
from numbers import Integral
from typing import Any

import torch

from fusetune_core.errors import InputError
from fusetune_kernels._torch_compat import autocasting
from fusetune_kernels.ops.attention.arguments import Options
from fusetune_kernels.ops.attention.description import KERNEL
from fusetune_kernels.runtime.tensors import real_number, require_tensors

Tensor = torch.Tensor

_FULL, _CAUSAL = Options(False), Options(True)
_WIDEST = 2**62  # an operator's integers have 64 bits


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
    window: int | None = None,
    key_padding_mask: Tensor | None = None,
) -> Any:
    """softmax(scale · q kᵀ) v, for q (batch, sq, heads, d), k (batch, sk, kv heads, d) and v (batch, sk, kv heads, dv).

    Returns `out`, (batch, sq, heads, dv), and with `return_lse` also the fp32 log of each softmax's denominator,
    (batch, heads, sq). Both are contiguous and differentiable. `scale` is 1/√d unless given. The `causal` mask aligns
    the last query with the last key; a query that sees no key gives zeros and an `lse` of -inf.

    With `window`, a query sees only the keys fewer than that many positions away, aligned as for `causal`.
    `key_padding_mask` is (batch, keys), True or 1 for a real key. The other keys and their values reach nothing.

    With `cu_seqlens` the tensors hold packed sequences that start at its entries, and have no batch axis or a batch
    of 1. `cu_seqlens_k` divides k and v if their lengths differ from q's. Tokens after the last entry are padding.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        require_tensors(q=q, k=k, v=v)
    options = (_CAUSAL if causal else _FULL) if scale is None else Options(bool(causal), _finite(scale))
    if window is not None:
        options = Options(options.causal, options.scale, _whole(window))
    mask = None if key_padding_mask is None else _as_bool(key_padding_mask)
    if autocasting():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if cu_seqlens is None:
        both = KERNEL(q, k, v, None, cu_seqlens_k, mask, options)
        return both if return_lse else both[0]
    k_ends = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    require_tensors(cu_seqlens=cu_seqlens, cu_seqlens_k=k_ends)
    if cu_seqlens_k is None and q.dim() == k.dim() >= 3 and q.shape[-3] != k.shape[-3]:
        raise InputError(f"q has {q.shape[-3]} tokens but k has {k.shape[-3]}, so cu_seqlens_k must be given too")
    if q.dim() == k.dim() == v.dim() == 3:
        mask = mask.unsqueeze(0) if mask is not None and mask.dim() == 1 else mask
        out, lse = KERNEL(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), cu_seqlens, k_ends, mask, options)
        out, lse = out.squeeze(0), lse.squeeze(0)
    else:
        out, lse = KERNEL(q, k, v, cu_seqlens, k_ends, mask, options)
    return (out, lse) if return_lse else out


def _finite(scale: Any) -> float:
    scale = real_number("scale", scale)
    if not -math.inf < scale < math.inf:
        raise InputError(f"scale must be a finite number, not {scale!r}")
    return scale


def _whole(window: Any) -> int:
    """An int from any integer of Python or NumPy. One that torch.compile has made symbolic stays so."""
    if type(window) is not int and not isinstance(window, torch.SymInt):
        if isinstance(window, bool) or not isinstance(window, Integral):
            raise InputError(f"window must be a whole number above 0, or None, not {window!r:.50}")
        window = operator.index(window)
    return min(window, _WIDEST)


def _as_bool(mask: Tensor) -> Tensor:
    """A floating-point mask is left to be refused: it may be additive, where 0 means a real key."""
    if not isinstance(mask, Tensor):
        require_tensors(key_padding_mask=mask)
    return mask if mask.dtype is torch.bool or mask.is_floating_point() or mask.is_complex() else mask.bool()


def _autocast(t: Tensor) -> Tensor:
    kind = t.device.type
    eligible = t.is_floating_point() and t.dtype != torch.float64 and torch.amp.is_autocast_available(kind)
    return t.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else t
