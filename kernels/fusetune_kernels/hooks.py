"""What a built-in operation tells the call path beyond a `Kernel`'s public fields."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Operator:
    """A kernel's call under a name and a schema of its own. A kernel with none is called as `fusetune::call`.

    flatten(*args): the operator's arguments for the kernel's, or None for a call that is another operator's.
    unflatten(*flat): the kernel's arguments for the operator's.
    present(*args): which results the call has. An operator cannot return None, so the others are empty tensors.
    """

    name: str
    schema: str
    flatten: Callable[..., tuple[Any, ...] | None]
    unflatten: Callable[..., tuple[Any, ...]]
    present: Callable[..., Sequence[bool]] | None = None

    def restore(self, results: Any, args: tuple[Any, ...]) -> Any:
        if self.present is None:
            return results
        return tuple([each if there else None for each, there in zip(results, self.present(*args), strict=True)])


@dataclass(frozen=True)
class Hooks:
    """Each function takes the kernel's arguments, unless it says otherwise.

    formula: validates the call and runs the reference. It names no problem, so it fixes no size in a traced graph.
    differentiable: whether the kernel's `backward` gives every gradient that this call needs.
    check_indices: checks the values of integer tensors. It runs on every call that has one on the CPU.
    settings(): the global switches that the choice of a config depends on.
    varying: positions of the numbers that `describe` and `prepare` do not read, so that they may change on every call.
    sharded(kernel, *args): the call on DTensors. Without it they go to the reference.
    training(options): the last argument of a call that needs a gradient, if its forward pass must return more.
    operators: the names and schemas under which graphs hold the kernel.
    """

    formula: Callable[..., Any] | None = None
    differentiable: Callable[..., bool] | None = None
    check_indices: Callable[..., None] | None = None
    settings: Callable[[], Hashable] | None = None
    varying: tuple[int, ...] = ()
    sharded: Callable[..., Any] | None = None
    training: Callable[[Any], Any] | None = None
    operators: tuple[Operator, ...] = ()
