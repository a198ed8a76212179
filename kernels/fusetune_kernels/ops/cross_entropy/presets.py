"""Linear cross-entropy's named sweeps."""

from fusetune_kernels.kernel import Sweep

_HEADS = [(576, 49152), (768, 50257), (896, 151936), (2048, 128256)]  # SmolLM2-135M, GPT-2, Qwen2.5-0.5B, Llama-3.2-1B
_TYPICAL: Sweep = {"tokens": [2048], "hidden_size": [576], "vocab_size": [49152], "training": [True]}
_EACH_USE: Sweep = {"dtype": ["bf16"], "tokens": [2048, 8192], "training": [False, True], "frozen": [False, True]}

PRESETS: dict[str, list[Sweep]] = {
    "cross-entropy-full": [
        *({**_EACH_USE, "hidden_size": [hidden], "vocab_size": [vocabulary]} for hidden, vocabulary in _HEADS),
        {**_TYPICAL, "dtype": ["fp32", "bf16", "fp16"], "pass": ["forward", "backward"]},
        *({**_TYPICAL, option: [True]} for option in ("biased", "smoothing", "softcap")),
    ],
}
