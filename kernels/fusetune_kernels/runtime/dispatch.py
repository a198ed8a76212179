"""Chooses a config for a call on plain tensors, and keeps the prepared launch for the next call that looks the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fusetune_core.errors import InputError
from fusetune_core.layers import Layers, devices_of, listed_devices
from fusetune_core.lookup import distance_to
from fusetune_core.sources import ENTRIES_FROM
from fusetune_core.types import Config, Device, Params, Problem
from fusetune_kernels._torch_compat import autocasting, deterministic
from fusetune_kernels.runtime import tables
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.rescaling import rescaled
from fusetune_kernels.runtime.safeguards import safeguards
from fusetune_kernels.runtime.tensors import tensors_among
from fusetune_kernels.runtime.tracing import Call, observers, report
from fusetune_kernels.runtime.warnings import warn_once

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel, Launch

MAX_REMEMBERED = 32768  # launches


class Prepared(NamedTuple):
    launch: Launch
    call: Call


prepared: dict[Hashable, Prepared] = {}
_forced: Callable[[Kernel, Problem], Config] | None = None
_instrument: Callable[[Launch], Launch] | None = None


@tables.on_change.append
def _forget() -> None:
    global prepared
    prepared = {}  # a new dict: a call that began under the old table stores its choice in the old one


def key_of(kernel: Kernel, args: tuple[Any, ...]) -> Hashable:
    """All that a launch may assume. A device object is slow to make and to hash."""
    hooks, key = kernel.hooks, [kernel, torch.get_num_threads(), deterministic(), autocasting()]
    for at, arg in enumerate(args):
        if arg is None or at in hooks.varying:
            key.append(None)
        elif isinstance(arg, torch.Tensor):
            key.append((arg.shape, arg.stride(), arg.dtype, arg.is_cpu or arg.device))
        else:
            key.append((type(arg), arg if kernel.built_in else _constant(kernel, arg)))
    return *key, hooks.settings and hooks.settings()


def _constant(kernel: Kernel, value: Any) -> Any:
    """Refuses a value that could change, or hold a tensor, unseen."""
    if isinstance(value, torch.Tensor) or not isinstance(value, Hashable):
        raise InputError(
            f"{kernel.name} takes each tensor as an argument of its own, and otherwise only values that cannot change, "
            f"such as numbers, text and tuples of them. It was given a {type(value).__name__}"
        )
    for each in value if isinstance(value, tuple) else getattr(value, "__dataclass_fields__", ()):
        _constant(kernel, each if isinstance(value, tuple) else getattr(value, each))
    return value


def run(kernel: Kernel, key: Hashable, args: tuple[Any, ...], safeguarded: bool = True) -> Any:
    """Launches the kernel. Validation, lookup and compilation happen only for a key that has not been met.

    A decorated kernel is not `safeguarded`: its launch is the user's own code, on arguments of any kind.
    """
    launches = prepared
    if known := launches.get(key):
        if observers:
            report(known.call)
        return known.launch(*args)
    problem = kernel.problem_for(*args)
    calls = choices(kernel, problem, describe_device(tensors_among(args)[0].device))
    guarded = safeguards(kernel, args) if safeguarded else lambda launch: launch

    def first(*args: Any) -> Any:
        launch, call, result = launch_first(kernel, calls, args)
        if len(launches) >= MAX_REMEMBERED:
            launches.clear()
        launches[key] = Prepared(guarded(_instrument(launch) if _instrument else launch), call)
        report(call)
        return result

    return guarded(first)(*args)


def launch_first(kernel: Kernel, calls: list[Call], args: tuple[Any, ...]) -> tuple[Launch, Call, Any]:
    """Runs the first of `calls` that compiles and launches, and returns it with its result."""
    call, *fallbacks = calls
    originals = [(t, t.detach().clone()) for t in kernel.updated(*args)] if fallbacks else []
    while True:
        try:
            launch = kernel.prepare(call.problem, call.config, *args)
            return launch, call, launch(*args)
        except Exception as error:
            for t, original in originals:  # a launch may fail halfway through an update
                t.detach().copy_(original)
            if not fallbacks or (isinstance(error, torch.OutOfMemoryError) and call.source == "default"):
                raise
            failure = f"{call.config} failed on {call.problem}, so {fallbacks[0].config} runs instead"
            warn_once((kernel.name, call.config), f"{failure}: {type(error).__name__}: {error}")
            call = fallbacks.pop(0)


def choices(kernel: Kernel, problem: Problem, device: Device) -> list[Call]:
    """The config for a problem, followed by those to fall back on if it cannot compile or launch."""
    if _forced is not None:
        return [Call(problem, _forced(kernel, problem), "exact", device)]
    defaults = [Call(problem, config, "default", device) for config in kernel.fallbacks(problem, device)]
    loaded = tables.loaded()
    if loaded is None:
        return defaults
    if not loaded.serves(device) and device.kind != "meta":
        _warn_of_no_entries(loaded, device)

    def added(implementation: str) -> Params:
        space = kernel.spaces(problem, device).get(implementation)
        return {} if space is None else space.added

    bans, valid = loaded.bans(device), partial(kernel.accepts, problem, device)
    defaults.sort(key=lambda call: bans.cover(problem, call.config, added=added))
    rescale = partial(rescaled, kernel, problem, device)
    found = loaded.find(problem, device, valid, repeatable_only=deterministic(), added=added, rescale=rescale)
    if found is None:
        return defaults
    entry, config, table = found
    if changes := kernel.changes_since(entry.environment, device):
        warn_once(
            (table, kernel.name, entry.environment),
            f"{table} is stale: it was tuned for {kernel.name} in another environment ({changes}). "
            "Its configs are used where they are still valid; `tune run` refreshes them",
        )
    source = "nearest" if distance_to(problem, entry.problem) else "exact"
    chosen = Call(problem, config, source, device, table, None if entry.device == device else entry.device)
    return [chosen, *(call for call in defaults if call.config != config)]


def _warn_of_no_entries(loaded: Layers, device: Device) -> None:
    held = listed_devices(loaded.layers)
    message = f"{loaded.name} has nothing for {device}, so the defaults apply. It holds: {held}"
    if any(other.kind == device.kind for other in devices_of(loaded.layers)):
        message += f". To use another device's entries, name it in load_configs(entries_from=...) or {ENTRIES_FROM}"
    warn_once(device, message)


@contextlib.contextmanager
def force(choose: Config | Callable[[Kernel, Problem], Config]) -> Iterator[None]:
    """For tests and benchmarks: every call takes this config, on any device, unchecked and with no fallback."""
    global _forced
    before, _forced = _forced, (lambda kernel, problem: choose) if isinstance(choose, Config) else choose
    try:
        tables.switch(tables.loaded())
        yield
    finally:
        _forced = before
        tables.switch(tables.loaded())


@contextlib.contextmanager
def instrumented(wrap: Callable[[Launch], Launch]) -> Iterator[None]:
    """For profiling: every launch but the first of its kind goes through `wrap`."""
    global _instrument
    try:
        _instrument = wrap
        tables.switch(tables.loaded())
        yield
    finally:
        _instrument = None
        tables.switch(tables.loaded())
