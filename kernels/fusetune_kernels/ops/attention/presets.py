"""Attention's named sweeps, and the sweeps that a model implies."""

from collections.abc import Mapping
from typing import Any

from fusetune_kernels.kernel import Sweep

_BOTH: Sweep = {"dtype": ["bf16"], "pass": ["forward", "backward"]}
_LLAMA_3_8B: Sweep = {"heads": [32], "kv_heads": [8], "head_dim": [128], "causal": [True]}

PRESETS: dict[str, list[Sweep]] = {
    "attention-full": [
        {
            **_BOTH,
            "dtype": ["fp32", "bf16", "fp16"],
            "seq_len": [1024, 4096, 16384],
            "heads": [16],
            "head_dim": [64, 128, 256],
            "causal": [False, True],
        },
        {**_BOTH, **_LLAMA_3_8B, "seq_len": [2048], "transpose": ["none", "0-1", "1-2", "2-3"]},
        {**_BOTH, **_LLAMA_3_8B, "seq_len": [512], "kv_len": [4096]},
        {**_BOTH, **_LLAMA_3_8B, "seq_len": [8192], "batch": [11], "packed": [True]},
        {**_BOTH, **_LLAMA_3_8B, "seq_len": [8192], "window": [1024, 4096]},
        {**_BOTH, **_LLAMA_3_8B, "seq_len": [2048], "batch": [4], "padded": [True], "window": [0, 1024]},
        {**_LLAMA_3_8B, "seq_len": [1], "kv_len": [16384], "batch": [16], "padded": [True], "window": [0, 4096]},
        {**_LLAMA_3_8B, "dtype": ["bf16", "fp16"], "seq_len": [1], "kv_len": [1024, 4096, 16384], "batch": [1, 16]},
        {**_BOTH, "seq_len": [2048], "heads": [16], "head_dim": [192], "value_dim": [128], "causal": [True]},
        {
            **_BOTH,
            "seq_len": [512],
            "kv_len": [1024],
            "batch": [2],
            "heads": [64],
            "head_dim": [1024],
            "value_dim": [512],
        },
    ],
}


def from_model(config: Mapping[str, Any]) -> list[Sweep]:
    """Self-attention at the model's heads: causal, unless it names an architecture that is not a language model."""
    heads = config.get("num_attention_heads") or config.get("n_head")
    hidden = config.get("hidden_size") or config.get("n_embd")
    latent = config.get("qk_nope_head_dim", 0) + config.get("qk_rope_head_dim", 0)
    if not heads or not (dim := latent or config.get("head_dim") or (hidden or 0) // heads):
        return []
    names = config.get("architectures") or ["CausalLM"]
    return [
        {
            "heads": [heads],
            "kv_heads": [config.get("num_key_value_heads") or heads],
            "head_dim": [dim],
            "value_dim": [config.get("v_head_dim") or dim],
            "causal": [any(word in name for name in names for word in ("CausalLM", "LMHead", "Generation"))],
        }
    ]
