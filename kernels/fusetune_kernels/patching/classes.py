"""A module is patched by giving it a subclass of its own class, so its parameters, hooks and state dict stay."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch.nn.utils import parametrize

Module = torch.nn.Module
MakeForward = Callable[[Any, Any], Callable[..., Any]]  # (the original class, a recipe) to the new `forward`


class Different(Exception):
    """A module could not be shown to compute what a kernel does. The message says why."""


def is_patched(module: Module) -> bool:
    return hasattr(type(module), "_fusetune_recipe")


def patch(module: Module, make_forward: MakeForward, recipe: Hashable) -> None:
    patched = patched_class(parametrize.type_before_parametrizations(module), make_forward, recipe)
    if parametrize.is_parametrized(module):
        # Its class must stay outermost to be removed. Deep copies of the module share that class, so it is copied.
        patched = type(type(module).__name__, (patched,), dict(vars(type(module))))
    module.__class__ = patched


@cache
def patched_class(original: type, make_forward: MakeForward, recipe: Hashable) -> type[Module]:
    """It keeps the original's name, which wrapping policies and `_no_split_modules` go by."""

    def reduce(self: Module, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (original, make_forward, recipe), self.__getstate__()

    members = {"forward": make_forward(original, recipe), "__reduce_ex__": reduce, "_fusetune_recipe": recipe}
    return type(original.__name__, (original,), {**members, "__module__": original.__module__})


def _rebuild(original: Any, make_forward: MakeForward, recipe: Hashable) -> Module:
    return object.__new__(patched_class(original, make_forward, recipe))


def agree(actual: Any, expected: torch.Tensor) -> bool:
    """Equal on nearly all elements. `assert_close` is too loose: it passes a different order of rounding."""
    if not isinstance(actual, torch.Tensor) or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    actual, expected = actual.double(), expected.double()
    same = torch.isclose(actual, expected, rtol=2e-5, atol=2e-6)
    return bool(same.double().mean() >= 0.99) and torch.allclose(actual, expected, rtol=0.03, atol=0.03)
