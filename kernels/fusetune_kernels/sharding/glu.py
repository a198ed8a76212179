"""The gated activations on DTensors. They are elementwise, so any axis stays split, with no collective."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate

from fusetune_kernels.ops.glu import arguments
from fusetune_kernels.sharding.pieces import distributed, joined, leader, placed

Tensor = torch.Tensor


def _shared(gate: Placement, up: Placement) -> Placement:
    """A replicated tensor follows a split one for nothing. A partial sum has to be completed first."""
    return next((each for each in (gate, up) if not (each.is_replicate() or each.is_partial())), Replicate())


def sharded_glu(local_glu: Callable[..., Tensor], gate: Any, up: Any, grad: None, activation: str) -> Tensor:
    """`local_glu` takes plain tensors. Autograd calls it for the backward pass."""
    mesh = (leader("gate", gate, up=up) if isinstance(gate, DTensor) else up).device_mesh
    arguments.validate(gate, up, grad, activation)
    gate, up = distributed(gate, mesh), distributed(up, mesh)
    placements = list(map(_shared, gate.placements, up.placements))
    gate, up = placed(gate, placements), placed(up, placements)
    out = local_glu(gate.to_local(), up.to_local(), None, activation)
    return joined(out, gate, arguments.output_strides(gate.shape))
