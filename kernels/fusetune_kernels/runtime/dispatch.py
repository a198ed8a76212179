"""Chooses a config for a call, and remembers the prepared launch for the next call that looks the same."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from fusetune_core.lookup import distance_to
from fusetune_core.words import Config, Device, Problem
from fusetune_kernels.description import Kernel, Launch
from fusetune_kernels.runtime import tables
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.notices import warn_once
from fusetune_kernels.runtime.observe import Call, observers, report

MAX_REMEMBERED = 8192  # launches for each dispatcher

_threads = torch.get_num_threads
_deterministic = torch._C._get_deterministic_algorithms
_forced: Callable[[Kernel, Problem], Config] | None = None


def layout_key(t: torch.Tensor | None) -> Hashable:
    """All that a launch may assume about one argument. A device object is slow to make and to hash."""
    return None if t is None else (t.shape, t.stride(), t.dtype, t.is_cpu or t.device)


class Dispatcher:
    """Runs one kernel's calls: `dispatcher(key, *args)`.

    `describe(key, *args)` validates the arguments and returns their Problem. It runs only for a key not met before, so
    the key must hold everything that it and `Implementation.prepare` read.
    """

    def __init__(self, kernel: Kernel, describe: Callable[..., Problem]) -> None:
        self._kernel, self._describe = kernel, describe
        self._launches: dict[Hashable, tuple[Launch, Call]] = {}
        tables.on_change.append(self._forget)

    def _forget(self) -> None:
        self._launches = {}  # a new dict: a call that began under the old table stores its choice in the old one

    def __call__(self, key: Hashable, *args: Any) -> Any:
        known = self._launches.get((key, _threads(), _deterministic()))
        if known is None:
            return self._first(key, args)
        if observers:
            report(known[1])
        return known[0](*args)

    def prepared(self, key: Hashable) -> tuple[Launch, Call] | None:
        return self._launches.get((key, _threads(), _deterministic()))

    def _first(self, key: Hashable, args: tuple[Any, ...]) -> Any:
        launches = self._launches
        problem = self._describe(key, *args)
        device = describe_device(next(arg for arg in args if isinstance(arg, torch.Tensor)).device)
        launch, call, result = launch_first(self._kernel, choices(self._kernel, problem, device), args)
        if len(launches) >= MAX_REMEMBERED:
            launches.clear()
        launches[key, _threads(), _deterministic()] = launch, call
        report(call)
        return result


def launch_first(kernel: Kernel, calls: list[Call], args: tuple[Any, ...]) -> tuple[Launch, Call, Any]:
    """Runs the first of `calls` that compiles and launches, and returns it with its result."""
    call, *fallbacks = calls
    while True:
        try:
            launch = kernel.prepare(call.problem, call.config, *args)
            return launch, call, launch(*args)
        except Exception as error:
            if not fallbacks or (isinstance(error, torch.OutOfMemoryError) and call.source == "default"):
                raise
            failure = f"{call.config} failed on {call.problem}, so {fallbacks[0].config} runs instead"
            warn_once((kernel.name, call.config), f"{failure}: {type(error).__name__}: {error}")
            call = fallbacks.pop(0)


def choices(kernel: Kernel, problem: Problem, device: Device) -> list[Call]:
    """The config for a problem, followed by those to fall back on if it cannot compile or launch."""
    if _forced is not None:
        return [Call(problem, _forced(kernel, problem), "exact", device)]
    defaults = [Call(problem, config, "default", device) for config in kernel.defaults(problem, device)]
    loaded = tables.loaded()
    if loaded is None:
        return defaults
    index = loaded.index(device)
    defaults.sort(key=lambda call: index.banned(problem, call.config))
    entry = index.find(problem, lambda c: kernel.accepts(problem, device, c), repeatable_only=_deterministic())
    if entry is None:
        return defaults
    if changes := kernel.changes_since(entry.environment, device):
        warn_once(
            (kernel.name, entry.environment),
            f"{loaded.name} was tuned for {kernel.name} in another environment ({changes}). "
            "Its configs are used where they are still valid; `tune run` refreshes them",
        )
    chosen = Call(problem, entry.config, "nearest" if distance_to(problem, entry.problem) else "exact", device)
    return [chosen, *(call for call in defaults if call.config != entry.config)]


@contextlib.contextmanager
def force(choose: Config | Callable[[Kernel, Problem], Config]) -> Iterator[None]:
    """For tests and benchmarks: every call takes this config, on any device, unchecked and with no fallback."""
    global _forced
    before, _forced = _forced, (lambda kernel, problem: choose) if isinstance(choose, Config) else choose
    try:
        for forget in tables.on_change:
            forget()
        yield
    finally:
        _forced = before
        for forget in tables.on_change:
            forget()
