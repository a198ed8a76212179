"""RoPE's named sweeps, and the sweeps that a model implies."""

from collections.abc import Mapping
from typing import Any

from fusetune_kernels.kernel import Sweep

_LLAMA_3_8B: Sweep = {"dtype": ["bf16"], "seq_len": [2048], "batch": [1], "heads": [32], "head_dim": [128]}
_SMALL: Sweep = {"dtype": ["bf16"], "seq_len": [256], "batch": [2], "heads": [32], "head_dim": [128]}

PRESETS: dict[str, list[Sweep]] = {
    "demo": [
        {**_LLAMA_3_8B, "pass": ["forward", "backward"]},
        {**_SMALL, "dtype": ["fp32", "bf16", "fp16"], "seq_len": [1, 16, 256], "pass": ["forward", "backward"]},
        {**_SMALL, "head_dim": [128, 256], "rotary_fraction": [0.5, 1.0]},
        {**_SMALL, "transpose": ["0-1", "2-3"], "dtype": ["fp32", "bf16", "fp16"]},
    ],
    "rope-full": [
        {
            "dtype": ["fp32", "bf16", "fp16"],
            "pass": ["forward", "backward"],
            "seq_len": [2048, 4096],
            "batch": [2],
            "heads": [64],
            "head_dim": [128, 256],
            "rotary_fraction": [0.5, 1.0],
            "transpose": ["none", "0-1", "2-3"],
            "output_transpose": [False, True],
            "grad_layout": ["dense", "expanded"],
            "variant": ["freqs", "cached", "cached-fp32", "packed"],
        }
    ],
}


def from_model(config: Mapping[str, Any]) -> list[Sweep]:
    """q and k as a patched Hugging Face model passes them: stored batch first, with cached cos and sin.

    They are planned together and each alone, since a sharded or partly frozen model rotates them in two launches.
    """
    rope = {**config, **(config.get("rope_parameters") or {})}
    heads = config.get("num_attention_heads")
    if not heads or not {"rope_theta", "rotary_pct", "rotary_emb_base", "rope_parameters"} & rope.keys():
        return []
    shared = {
        "head_dim": [config.get("head_dim") or config["hidden_size"] // heads],
        "rotary_fraction": [rope.get("partial_rotary_factor") or rope.get("rotary_pct") or 1.0],
        "variant": ["cached"],
        "output_transpose": [True],
        "transpose": ["0-1"],
        "grad_layout": ["0-1"],
    }
    key_heads = config.get("num_key_value_heads") or heads
    return [{**shared, "heads": sorted({heads, key_heads})}, {**shared, "heads": [heads], "key_heads": [key_heads]}]
