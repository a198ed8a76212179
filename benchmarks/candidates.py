"""A case's functions as candidates of `fusetune.bench`. Each is given the case, and then its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cases import Case, Function

from fusetune_kernels._torch_compat import keep_compiled_graphs
from fusetune_kernels.runtime import dispatch, shortcuts, tables

TUNED, DEFAULT = "tuned", "default"


def inputs_of(case: Case) -> tuple[Any, ...]:
    keep_compiled_graphs()  # as in a rehearsal, or the compiler would miss what that cached
    return case, *case.inputs()


class Contender:
    """Ours or a peer. Its first call, which is never timed, binds its launches: with no table if it is the default.

    Later calls only point the runtime at those launches, so none loads a table or looks a config up. Peers take the
    same steps, so that all pay alike for them.
    """

    def __init__(self, name: str) -> None:
        self._name, self._case = name, None

    def __call__(self, case: Case, *inputs: torch.Tensor) -> Any:
        if case is not self._case:
            self._bind(case)
        shortcuts.known, dispatch.prepared = self._launches
        out = self._function(*inputs)
        if case.backward:
            out.register_hook(self._before_backward)
        return out

    def _before_backward(self, grad: torch.Tensor) -> torch.Tensor:
        shortcuts.known, dispatch.prepared = self._launches
        return self._case.laid_out(grad)

    def _bind(self, case: Case) -> None:
        ours, loaded = self._name in (TUNED, DEFAULT), tables.loaded()
        self._function = case.ours if ours else case.ways()[self._name][1]
        tables.switch(None if self._name == DEFAULT else loaded)
        try:
            if ours:
                case.bound(case.ours, case.inputs())()
            self._case, self._launches = case, (shortcuts.known, dispatch.prepared)
        finally:
            tables.switch(loaded)


class _InPlaceOfBackward(torch.Tensor):
    """A result for which `torch.autograd.grad` makes `call`, and never enters autograd."""

    call: Callable[[], Any]

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            return args[0][0].call()
        return super().__torch_function__(func, types, args, kwargs)


def limit(name: str, case: Case, *inputs: torch.Tensor) -> Any:
    """A limit's forward pass is what is timed, even in a round of backward passes."""
    if not case.backward:
        return case.limits[name](*inputs)
    result = torch.zeros(1, device=inputs[0].device, requires_grad=True).as_subclass(_InPlaceOfBackward)
    result.call = partial(case.limits[name], *(each.detach() for each in inputs))
    return result
