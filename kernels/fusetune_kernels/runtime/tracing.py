"""Lets a job see which config each call was given."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fusetune_core.types import Config, Device, Problem


@dataclass(frozen=True)
class Call:
    """One kernel call. `source` is "exact", "nearest" or "default".

    `table` names the table, or the layer, whose entry gave the config. `entries_from` is that entry's device, if it is
    not the call's own.
    """

    problem: Problem
    config: Config
    source: str
    device: Device
    table: str | None = None
    entries_from: Device | None = None


observers: list[Callable[[Call], None]] = []


def report(call: Call) -> None:
    for observer in tuple(observers):
        observer(call)


@contextlib.contextmanager
def trace() -> Iterator[list[Call]]:
    """Collects the kernel calls made inside the block, on any thread: autograd runs GPU backward passes on its own."""
    calls: list[Call] = []
    observer = calls.append
    observers.append(observer)
    try:
        yield calls
    finally:
        observers.remove(observer)
