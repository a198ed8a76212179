"""A function's backward pass, as something to check and time."""

from collections.abc import Callable
from typing import Any

import torch

from fusetune.measure.check.tensors import Args, Tensor, map_tensors, tensors_in
from fusetune_core.errors import InputError


def differentiable(args: Args) -> Args:
    """If no tensor requires a gradient, all the floating ones do."""
    if not any(tensor.requires_grad for tensor in tensors_in(args)):
        args = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), args)
    if not any(tensor.requires_grad for tensor in tensors_in(args)):
        raise InputError("a backward pass needs a floating tensor among the inputs")
    return args


def _gradient(out: Tensor, seed: int) -> Tensor:
    """The same values for every candidate and dtype."""
    generator = torch.Generator(out.device).manual_seed(seed + 1)
    return torch.randn(out.shape, generator=generator, device=out.device).bfloat16().to(out.dtype)


def backward_of(function: Callable[..., Any], args: Args) -> Callable[[], Any]:
    """Runs the forward pass now. The call that it returns runs the backward pass, and gives the results of both."""
    wanted = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
    with torch.enable_grad():
        result = function(*args)
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    if not outputs:
        raise TypeError("none of its results has a gradient")
    grads = [_gradient(out, seed) for seed, out in enumerate(outputs)]
    result = map_tensors(Tensor.detach, result)
    return lambda: (result, torch.autograd.grad(outputs, wanted, grads, retain_graph=True, materialize_grads=True))


class Backward:
    """Keeps a graph for each copy of the arguments, so that only the first call on one runs the forward pass."""

    def __init__(self, function: Callable[..., Any], first: Args) -> None:
        self._function, self._graphs = function, dict[int, tuple[Args, Callable[[], Any]]]()
        self._at = next(at for at, each in enumerate(first) if tensors_in(each))

    def __call__(self, *args: Any) -> Any:
        if (found := self._graphs.get(key := id(args[self._at]))) is None:
            found = self._graphs[key] = args, backward_of(self._function, args)
        return found[1]()
