"""The `torch` candidate: eager PyTorch's operators, with each product taken in place."""

from typing import Any

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.glu.arguments import output_strides
from fusetune_kernels.ops.glu.reference import activate, activate_backward

Tensor = torch.Tensor


def prepare(problem: Problem, params: Params, gate: Tensor, *rest: Any) -> Launch:
    shape, strides = gate.shape, output_strides(gate.shape)

    def dense(result: Tensor) -> Tensor:
        return result if result.stride() == strides else result.new_empty_strided(shape, strides).copy_(result)

    def launch(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Any:
        if grad is None:
            return dense(activate(gate, activation).mul_(up))
        return dense(activate_backward(grad * up, gate, activation)), dense(activate(gate, activation).mul_(grad))

    return launch
