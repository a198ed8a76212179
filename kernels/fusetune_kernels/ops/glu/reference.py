"""The gated activations in plain PyTorch. They define the result, rounding included."""

from typing import Any

import torch
from torch.nn import functional

Tensor = torch.Tensor

_APPROXIMATE = {"gelu-tanh": "tanh", "gelu": "none"}


def activate(gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return functional.silu(gate)
    return functional.gelu(gate, approximate=_APPROXIMATE[activation])


def activate_backward(grad: Tensor, gate: Tensor, activation: str) -> Tensor:
    """The operators that autograd runs for `activate`."""
    if activation == "silu":
        return torch.ops.aten.silu_backward.default(grad, gate)
    return torch.ops.aten.gelu_backward.default(grad, gate, approximate=_APPROXIMATE[activation])


def _silu_backward(grad: Tensor, gate: Tensor) -> Tensor:
    """PyTorch's own operator has no derivative."""
    x = gate.to(torch.promote_types(gate.dtype, torch.float32))
    sigmoid = x.sigmoid()
    return (grad * sigmoid * (1 + x * (1 - sigmoid))).to(gate.dtype)


def glu(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Any:
    """Both passes are differentiable in every argument."""
    activated = activate(gate, activation)
    if grad is None:
        return (activated * up).contiguous()
    d_gate = _silu_backward(grad * up, gate) if activation == "silu" else activate_backward(grad * up, gate, activation)
    return d_gate.contiguous(), (grad * activated).contiguous()
