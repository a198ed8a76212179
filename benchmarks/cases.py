"""What a kernel's benchmark compares: our function, its peers and its limits, on one set of inputs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

import fusetune_kernels as fk
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.tracing import Call

Function = Callable[..., Any]


@dataclass
class Case:
    """`ours(*inputs())` and its peers. A backward case times the gradients of the inputs that require them."""

    label: str
    inputs: Callable[[], tuple[Any, ...]]
    ours: Function
    peers: Mapping[str, Function | list[Function]]  # checked against the first. Of a list, the fastest counts
    backward: bool = False
    limits: Mapping[str, Function] = field(default_factory=dict)  # timed as they are, whichever the pass
    expanded: bool = False  # the output's gradient is one value, as that of a sum is
    tolerance: float | None = None  # for ours, as a share of the largest value, in place of the tuner's
    rough: bool = False  # the first peer's half-precision sums are poor, so all are held to its result in fp64
    unchecked: Collection[str] = ()  # peers whose backward pass is right only the first time

    def __str__(self) -> str:
        return self.label

    def ways(self) -> dict[str, tuple[str, Function]]:
        """Each peer's functions under names of their own, with the peer's name."""
        return {
            f"{peer}, way {at + 1}" if at else peer: (peer, function)
            for peer, given in self.peers.items()
            for at, function in enumerate(given if isinstance(given, list) else [given])
        }

    def laid_out(self, grad: torch.Tensor) -> torch.Tensor:
        return grad.as_strided(grad.shape, [0] * grad.dim()) if self.expanded else grad

    def bound(self, function: Function, inputs: tuple[Any, ...]) -> Callable[[], Any]:
        if not self.backward:
            return lambda: function(*inputs)
        out = function(*inputs)
        wanted = [each for each in inputs if each.requires_grad]
        grad = self.laid_out(torch.randn(out.shape, dtype=out.dtype, device=out.device))
        return lambda: torch.autograd.grad(out, wanted, grad, retain_graph=True)

    def calls(self) -> list[Call]:
        call = self.bound(self.ours, self.inputs())
        with fk.trace() as calls:
            call()
        return calls

    def work(self, unit: Literal["bytes", "flops"]) -> int:
        """The least that one call must do, by its kernels' own counts."""
        return sum(getattr(find_kernel(call.problem.kernel), unit)(call.problem) for call in self.calls())
