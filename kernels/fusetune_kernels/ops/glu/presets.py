"""The gated activations' named sweeps, and the sweeps that a model implies."""

from collections.abc import Mapping
from typing import Any

from fusetune_kernels.kernel import Sweep
from fusetune_kernels.ops.glu.arguments import ACTIVATIONS

_BOTH_PASSES: Sweep = {"dtype": ["fp32", "bf16", "fp16"], "pass": ["forward", "backward"]}
_TYPICAL: Sweep = {**_BOTH_PASSES, "seq_len": [2048], "intermediate_size": [8192]}

PRESETS: dict[str, list[Sweep]] = {
    "glu-full": [
        {**_BOTH_PASSES, "seq_len": [1, 16, 256, 2048, 8192], "intermediate_size": [1536, 4864, 14336]},
        {**_TYPICAL, "activation": list(ACTIVATIONS), "transpose": ["none", "halves"]},
        {**_TYPICAL, "transpose": ["0-1"]},
        {**_TYPICAL, "grad_layout": ["expanded"]},
    ]
}

_BY_NAME = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu-tanh", "gelu": "gelu"}  # transformers' names


def from_model(config: Mapping[str, Any]) -> list[Sweep]:
    """A config does not say whether its MLP is gated. Those of models with RMSNorm nearly all are."""
    width, name = config.get("intermediate_size"), config.get("hidden_activation") or config.get("hidden_act")
    activation = _BY_NAME.get(str(name))
    if not isinstance(width, int) or activation is None or "rms_norm_eps" not in config:
        return []
    halves = str(config.get("model_type", "")).startswith(("phi3", "glm"))
    return [{"intermediate_size": [width], "activation": [activation], "transpose": ["halves" if halves else "none"]}]
