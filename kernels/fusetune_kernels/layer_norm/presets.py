"""LayerNorm's named sweeps, and the sweeps that a model implies."""

from collections.abc import Mapping
from typing import Any

from fusetune_kernels.description import Sweep
from fusetune_kernels.norms.presets import BOTH_FORWARDS, FULL, TYPICAL, hidden_size

PRESETS: dict[str, list[Sweep]] = {"layer-norm-full": [*FULL, {**TYPICAL, "bias": ["none"]}]}


def from_model(config: Mapping[str, Any]) -> list[Sweep]:
    hidden = hidden_size(config)
    has_layer_norm = {"layer_norm_eps", "layer_norm_epsilon"} & config.keys() and "rms_norm_eps" not in config
    return [{"hidden_size": [hidden], **BOTH_FORWARDS}] if hidden and has_layer_norm else []
