"""What the two norms' named sweeps and model shapes share."""

from collections.abc import Mapping
from typing import Any

from fusetune_kernels.description import Sweep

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


def hidden_size(config: Mapping[str, Any]) -> int | None:
    return config.get("hidden_size") or config.get("n_embd")
