"""Which keys each query sees, in plain PyTorch and without waiting for a GPU."""

import torch
from torch.nn.functional import pad

from fusetune_kernels.ops.attention.arguments import Options, Sizes

Tensor = torch.Tensor


def key_ranges(
    g: Sizes, q_ends: Tensor | None, k_ends: Tensor | None, options: Options, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For each query, the first key and the key after the last that its sequence, `causal` and `window` allow."""
    token = torch.arange(g.queries, device=device)
    if q_ends is None or k_ends is None:
        first, end, position = torch.zeros_like(token), torch.full_like(token, g.keys), token + (g.keys - g.queries)
    else:
        q_ends, k_ends, last = q_ends.long().contiguous(), k_ends.long(), q_ends.shape[0] - 1
        after = torch.searchsorted(q_ends, token, right=True)  # padding gets last + 1, and so no keys
        first, after = k_ends[(after - 1).clamp(min=0)], after.clamp(max=last)
        end = k_ends[after]
        position = end - q_ends[after] + token
    if window := options.binding_window(g.queries, g.keys):
        first, end = torch.maximum(first, position - window + 1), torch.minimum(end, position + window)
    return first, torch.minimum(end, position + 1) if options.causal else end


def blind_queries(first: Tensor, end: Tensor, key_mask: Tensor) -> Tensor:
    """(batch, queries), True where a query's range holds no real key."""
    real_before, keys = pad(key_mask.cumsum(1), (1, 0)), key_mask.shape[1]
    return real_before[:, end.clamp(0, keys)] <= real_before[:, first.clamp(0, keys)]


def without(t: Tensor, tokens: Tensor) -> Tensor:
    """(batch, seq, heads, dim) with zeros at these (batch, seq) tokens, so that a NaN there reaches nothing."""
    return t.masked_fill(tokens[:, :, None, None], 0)
