"""RMSNorm's named sweeps, and the sweeps that a model implies."""

from collections.abc import Mapping
from typing import Any

from fusetune_kernels.description import Sweep
from fusetune_kernels.norms.presets import BOTH_FORWARDS, FULL, TYPICAL, hidden_size

PRESETS: dict[str, list[Sweep]] = {
    "rms-norm-full": [*FULL, {**TYPICAL, "rounding": ["once", "llama", "gemma"], "residual": [False, True]}]
}


def from_model(config: Mapping[str, Any]) -> list[Sweep]:
    """The norms of a patched Hugging Face model. Those of q and k have a row for each head of each token."""
    hidden, family = hidden_size(config), str(config.get("model_type", ""))
    if not hidden or "rms_norm_eps" not in config:
        return []
    shared = {"rounding": ["gemma" if family.startswith("gemma") else "llama"], **BOTH_FORWARDS}
    sweeps: list[Sweep] = [{**shared, "hidden_size": [hidden]}]
    if family.startswith(("qwen3", "gemma3")) and (heads := config.get("num_attention_heads")):
        counts = sorted({heads, config.get("num_key_value_heads") or heads})
        per_head = {"hidden_size": [config.get("head_dim") or hidden // heads], "batch": counts}
        sweeps.append({**shared, **per_head, "transpose": ["0-1" if family.startswith("gemma3") else "none"]})
    return sweeps
