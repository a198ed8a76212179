"""Our entry in transformers' `AttentionInterface`. It stands in for "sdpa", which gets every call that it cannot do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fusetune_core.errors import InputError
from fusetune_kernels.ops.attention.api import flash_attention
from fusetune_kernels.patching.attention import NAME
from fusetune_kernels.patching.masks import Pattern, exporting, make_mask, pattern_of

Tensor = torch.Tensor

_SDPA = F.scaled_dot_product_attention
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_EXTRAS = ("softcap", "s_aux", "position_bias", "head_mask", "cache")
_CAUSAL, _FULL = Pattern(True), Pattern(False)


class Chosen:
    """Marks a module that `patch_model` was given, since a model built from its config names our entry too.

    Unpickling one imports this file, which registers the entries.
    """


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **named: Any
) -> Any:
    own = ALL_ATTENTION_FUNCTIONS["sdpa"]
    # Context parallelism works by replacing one of these two functions.
    intact = own is sdpa_attention_forward and F.scaled_dot_product_attention is _SDPA
    if intact and not args and hasattr(module, "_fusetune_attention") and _is_plain(query, key, value, named):
        pattern = _pattern(module, query, key, attention_mask, named.get("is_causal"))
        try:
            if pattern is not None:
                return _fused(query, key, value, pattern, named.get("scaling")), None
        except InputError:  # SDPA broadcasts more
            pass
    return own(module, query, key, value, attention_mask, *args, **named)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, named: dict[str, Any]) -> bool:
    if named.get("dropout") or named.get("output_attentions") or exporting():
        return False
    for name in _EXTRAS:
        if named.get(name) is not None:
            return False
    if not (isinstance(query, Tensor) and query.dtype in _DTYPES and query.dim() == key.dim() == value.dim() == 4):
        return False
    # In a compiled decoding step, the call of a Python operator costs more than the kernel saves.
    return not is_dynamo_compiling() or (query.shape[2] > 1 and query.shape[0] == key.shape[0])


def _pattern(module: Any, query: Tensor, key: Tensor, mask: Any, is_causal: bool | None) -> Pattern | None:
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if mask is None:
        if queries == 1 or not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            return _FULL
        # SDPA aligns the first query with the first key.
        return _CAUSAL if keys == queries else Pattern(True, keys=queries) if keys > queries else None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (batch, 1, queries, keys):
        return None
    return Pattern(real=mask[:, 0, 0]) if queries == 1 else pattern_of(mask)


def _fused(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, scale: Any) -> Tensor:
    causal, window, keys, real, cu_seqlens, _ = pattern
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if keys is not None:
        k, v = k[:, :keys], v[:, :keys]
    if cu_seqlens is None:
        return flash_attention(q, k, v, causal=causal, scale=scale, window=window, key_padding_mask=real)
    rows = (t.flatten(0, 1) for t in (q, k, v))
    out = flash_attention(*rows, causal=causal, scale=scale, window=window, cu_seqlens=cu_seqlens)
    return out.unflatten(0, q.shape[:2])


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
