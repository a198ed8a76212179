"""What must happen around a launch on every call, because it depends on values, addresses or the thread's state."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import torch

from fusetune_core.errors import InputError
from fusetune_kernels import _torch_compat as compat
from fusetune_kernels.runtime import inference
from fusetune_kernels.runtime.tensors import span, tensors_among

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel, Launch

Tensor = torch.Tensor


def safeguards(kernel: Kernel, args: tuple[Any, ...]) -> Callable[[Launch], Launch]:
    """Returns a function that wraps a launch in what calls like this one need. Most need nothing."""
    layers: list[Callable[[Launch], Launch]] = []
    if kernel.describe is None and (wanted := inference.layouts_to_restore(kernel, args)):
        layers.append(partial(_in_layouts, wanted, kernel.mutates))
    if compat.autocasting() and not kernel.built_in:
        layers.append(_without_autocast)
    if kernel.hooks.check_indices and any(t.is_cpu and not t.is_floating_point() for t in tensors_among(args)):
        layers.append(partial(_after, kernel.hooks.check_indices))
    if written := [at for at in kernel.mutates if args[at] is not None]:
        spans = {at: span(arg) for at, arg in enumerate(args) if isinstance(arg, Tensor)}
        layers.append(partial(_updating, kernel, written, spans))
    return lambda launch: reduce(lambda inner, layer: layer(inner), layers, launch)


def _in_layouts(wanted: dict[int, tuple[int, ...]], mutates: tuple[int, ...], launch: Launch) -> Launch:
    def copying(*args: Any) -> Any:
        copies = list(args)
        for at, strides in wanted.items():
            copies[at] = args[at].new_empty_strided(args[at].shape, strides).copy_(args[at])
        results = launch(*copies)
        for at in wanted.keys() & mutates:
            args[at].copy_(copies[at])
        return results

    return copying


def _without_autocast(launch: Launch) -> Launch:
    """Under autocast, a result's dtype would depend on which implementation ran."""

    def exactly(*args: Any) -> Any:
        with compat.autocast_off():
            return launch(*args)

    return exactly


def _after(check: Callable[..., None], launch: Launch) -> Launch:
    def checked(*args: Any) -> Any:
        check(*args)
        return launch(*args)

    return checked


def _updating(kernel: Kernel, written: list[int], spans: dict[int, int], launch: Launch) -> Launch:
    """Tells autograd of the update, and leaves arguments that may overlap to the reference."""
    pairs = [(a, b) for a in written for b in spans if (b > a or b not in written) and spans[a] and spans[b]]
    limits = [(a, b, -spans[b], spans[a]) for a, b in pairs]

    def updating(*args: Any) -> Any:
        for a, b, before, after in limits:
            if before < (distance := args[b].data_ptr() - args[a].data_ptr()) < after:
                if not distance:
                    raise InputError(f"{kernel.name} updates its tensors in place, but two share their memory")
                return kernel.call_reference(*args)
        results = launch(*args)
        torch.autograd.graph.increment_version([args[at] for at in written])
        return results

    return updating
