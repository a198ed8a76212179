"""The public gated activations."""

import torch

from fusetune_core.errors import unknown
from fusetune_kernels.ops.glu.description import KERNEL
from fusetune_kernels.runtime.tensors import require_tensors

Tensor = torch.Tensor


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`F.silu(gate) * up` for two tensors of one shape. Only they are saved for the backward pass."""
    return _glu(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """`F.gelu(gate, approximate=approximate) * up`, as `swiglu`. `approximate` is "tanh" or "none"."""
    if approximate not in ("tanh", "none"):
        raise unknown("approximate", approximate, ("tanh", "none"))
    return _glu(gate, up, "gelu-tanh" if approximate == "tanh" else "gelu")


def _glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if not (isinstance(gate, Tensor) and isinstance(up, Tensor)):
        require_tensors(gate=gate, up=up)
    if gate.dtype != up.dtype:
        return KERNEL.call_reference(gate, up, None, activation)
    return KERNEL(gate, up, None, activation)
