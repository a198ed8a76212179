"""Our entry in transformers' `AttentionMaskInterface`.

It returns the mask that SDPA would get, so a model may slice it or add to it, and SDPA can always take a call over.
Where our kernel can express the mask, the tensor also carries a `Pattern`. A mask made from it has none, and is
ours only if it still equals a recent pattern.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling, is_exporting
from transformers import masking_utils as theirs

from fusetune_kernels._torch_compat import edits, jit_tracing

Tensor = torch.Tensor

_EXAMPLES = {  # transformers builds a mask function from closures, which are known by their code
    "and": ("and_masks", ()),
    "window": ("sliding_window_overlay", (1,)),
    "packed": ("packed_sequence_mask_function", (None,)),
    "by position": ("remap_positions_for_packed_sequence", (None, None)),
}
_KINDS = {
    getattr(theirs, name)(*args).__code__: kind for kind, (name, args) in _EXAMPLES.items() if hasattr(theirs, name)
}


class Pattern(NamedTuple):
    causal: bool = False
    window: int | None = None
    keys: int | None = None  # how many are in use, if a static cache holds more
    real: Tensor | None = None  # (batch, keys), False for padding
    cu_seqlens: Tensor | None = None  # over all the rows, end to end
    edits: int | None = None


_recent: deque[tuple[torch.Size, Pattern]] = deque(maxlen=8)  # with the shapes of their masks, newest first


def pattern_of(mask: Tensor) -> Pattern | None:
    pattern = getattr(mask, "fusetune_pattern", None)
    if is_dynamo_compiling() or (pattern is not None and pattern.edits in (None, edits(mask))):
        return pattern
    # `generate`, a `device_map` and offloaded checkpoints all copy masks, and a recomputation must make the same calls.
    for pattern in [pattern for shape, pattern in tuple(_recent) if shape == mask.shape and _is_readable(mask)]:
        real, starts = (t if t is None else t.to(mask.device) for t in (pattern.real, pattern.cu_seqlens))
        if _describes(moved := pattern._replace(real=real, cu_seqlens=starts), mask):
            return moved
    return None


def _describes(pattern: Pattern, mask: Tensor) -> bool:
    batch, _, queries, width = mask.shape
    keys = pattern.keys or width
    seen = mask.new_ones((queries, keys))
    if pattern.causal:
        seen = seen.tril(keys - queries)
    if pattern.window is not None:
        seen = seen.triu(keys - queries - pattern.window + 1)
    if pattern.real is not None:
        seen = seen & pattern.real[:, None]
    if pattern.cu_seqlens is not None:
        sequence = torch.repeat_interleave(pattern.cu_seqlens.diff()).view(batch, queries)
        seen = seen & (sequence[:, :, None] == sequence[:, None])
    return torch.equal(F.pad(seen, (0, width - keys)).expand(batch, queries, width), mask[:, 0])


def make_mask(*args: Any, **named: Any) -> Any:
    if named.get("attention_mask") is not None and named["attention_mask"].is_meta:  # it has no values to look at
        named |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    own = theirs.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    if args or "q_length" not in named or own is not theirs.sdpa_mask or exporting():
        return own(*args, **named)
    if is_dynamo_compiling() or named["q_length"] == 1:
        mask: Any = own(**named)
    else:
        with torch.inference_mode(False):  # so that writes to it are counted
            mask = own(**named)
    if mask is not None and named["q_length"] > 1 and (pattern := _pattern(**named)) is not None:
        mask.fusetune_pattern = pattern if is_dynamo_compiling() else pattern._replace(edits=edits(mask))
        if not is_dynamo_compiling() and _is_readable(mask):
            _recent.appendleft((mask.shape, pattern))
    return mask


def exporting() -> bool:
    return is_exporting() or (not is_dynamo_compiling() and jit_tracing())


def _is_readable(t: Tensor) -> bool:
    return not (t.is_meta or theirs.is_tracing(t))


def _terms(function: Any) -> list[tuple[str, Any]]:
    """The conditions that a query and a key must all meet."""
    if function is theirs.causal_mask_function:
        return [("causal", None)]
    if function is theirs.bidirectional_mask_function:
        return []
    kind = _KINDS.get(getattr(function, "__code__", None))
    if kind is None:
        return [("other", None)]
    held = [cell.cell_contents for cell in function.__closure__]
    if kind == "and":
        return [term for each in held[0] for term in _terms(each)]
    if kind == "by position":  # within a packed sequence, positions differ as indices do
        return [(kind, None), *_terms(next(filter(callable, held)))]
    return [(kind, held[0])]


def _traced_terms(function: Any, config: Any, local_size: int | None, plain: bool) -> list[tuple[str, Any]]:
    """Dynamo cannot look into a closure, but transformers says when nothing has been laid over a causal mask."""
    if function is theirs.causal_mask_function or function is theirs.bidirectional_mask_function:
        return _terms(function)
    sliding = local_size is not None and local_size == getattr(config, "sliding_window", None)
    if plain and sliding and getattr(config, "attention_chunk_size", None) is None:
        return [("causal", None), ("window", local_size)]
    return [("other", None)]


def _pattern(
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Any = theirs.causal_mask_function,
    attention_mask: Tensor | None = None,
    **named: Any,
) -> Pattern | None:
    traced = is_dynamo_compiling()
    if traced:
        plain = named.get("allow_is_causal_skip", False)
        found = _traced_terms(mask_function, named.get("config"), named.get("local_size"), plain)
    else:
        found = _terms(mask_function)
    terms = dict(found)
    causal, window, sequences = "causal" in terms, terms.get("window"), terms.get("packed")
    if "other" in terms or len(terms) != len(found) or named.get("use_vmap"):
        return None
    if (window is not None and (not causal or window < 1)) or ("by position" in terms and sequences is None):
        return None
    if any(isinstance(each, Tensor) and not _is_readable(each) for each in (q_offset, kv_offset)):
        return None
    q_offset, kv_offset = (int(each) if isinstance(each, Tensor) else each for each in (q_offset, kv_offset))
    keys = q_offset + q_length - kv_offset if causal else kv_length  # the last query is aligned with the last of these
    if not 0 < keys <= kv_length:
        return None
    if window is not None and not traced and window >= keys:
        window = None
    if sequences is not None:
        if attention_mask is not None or q_offset or kv_length != q_length or not _is_readable(sequences):
            return None
        starts = F.pad(sequences.diff() != 0, (1, 0), value=True).flatten().nonzero().flatten()
        return Pattern(causal, window, cu_seqlens=F.pad(starts, (0, 1), value=sequences.numel()).int())
    real = None
    if attention_mask is not None:
        if attention_mask.dim() != 2 or attention_mask.dtype != torch.bool:
            return None
        real = attention_mask[:, kv_offset : kv_offset + keys]
        real = F.pad(real, (0, keys - real.shape[1]))  # also a copy, which the caller cannot change
        if _is_readable(real) and real.all():
            real = None
    return Pattern(causal, window, None if keys == kv_length else keys, real)
