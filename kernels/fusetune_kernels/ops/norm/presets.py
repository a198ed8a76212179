"""The norms' named sweeps, and the sweeps that a model implies."""

from collections.abc import Mapping
from typing import Any

from fusetune_kernels.kernel import Sweep

BOTH_FORWARDS: Sweep = {"training": [False, True]}  # backward has no such option, and is planned once
_BOTH_PASSES: Sweep = {"dtype": ["fp32", "bf16", "fp16"], "pass": ["forward", "backward"], **BOTH_FORWARDS}
TYPICAL: Sweep = {**_BOTH_PASSES, "seq_len": [2048], "batch": [2], "hidden_size": [4096]}
FULL: list[Sweep] = [
    {**_BOTH_PASSES, "seq_len": [1, 16, 256, 2048, 16384], "hidden_size": [768, 2048, 4096, 8192]},
    {**_BOTH_PASSES, "seq_len": [65536], "hidden_size": [128]},
    {**_BOTH_PASSES, "seq_len": [16], "hidden_size": [262144]},
    {**TYPICAL, "transpose": ["none", "0-1", "1-2", "0-2"]},
    {**TYPICAL, "grad_layout": ["expanded"]},
    {**TYPICAL, "weight": ["fp32", "none"]},
]
RMS_NORM: dict[str, list[Sweep]] = {
    "rms-norm-full": [*FULL, {**TYPICAL, "rounding": ["once", "llama", "gemma"], "residual": [False, True]}]
}
LAYER_NORM: dict[str, list[Sweep]] = {"layer-norm-full": [*FULL, {**TYPICAL, "bias": ["none"]}]}


def hidden_size(config: Mapping[str, Any]) -> int | None:
    return config.get("hidden_size") or config.get("n_embd")


def rms_norm_of(config: Mapping[str, Any]) -> list[Sweep]:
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


def layer_norm_of(config: Mapping[str, Any]) -> list[Sweep]:
    hidden = hidden_size(config)
    has_layer_norm = {"layer_norm_eps", "layer_norm_epsilon"} & config.keys() and "rms_norm_eps" not in config
    return [{"hidden_size": [hidden], **BOTH_FORWARDS}] if hidden and has_layer_norm else []
