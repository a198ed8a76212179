"""The tables that this process has loaded."""

import os
from collections.abc import Callable
from typing import Any

from fusetune_core.errors import InputError
from fusetune_core.layers import Layer, Layers, find_device
from fusetune_core.sources import CONFIGS, ENTRIES_FROM, join_sources
from fusetune_core.table import Table
from fusetune_core.types import Device
from fusetune_kernels.runtime.reading import Hashes, Sources, broadcast_layers, read_layers, read_listed
from fusetune_kernels.runtime.warnings import forget_warnings, warn_once

_loaded: Layers | None = None
_entries_from = ""  # the variable as it was at import, since `share_with_children` writes to it
on_change: list[Callable[[], None]] = []


def loaded() -> Layers | None:
    return _loaded


def install(table: Table | None, name: str = "the table", entries_from: Device | None = None) -> None:
    """Makes `table` the one that every later call uses."""
    forget_warnings()
    switch(None if table is None else Layers([Layer(table, name)], entries_from))


def switch(to: Layers | None) -> None:
    """Goes back to what `loaded` returned. Every later call looks its config up again."""
    global _loaded
    _loaded = to
    for forget in on_change:
        forget()


def load_configs(
    path_or_url: Sources, *, group: Any = None, sha256: Hashes = None, entries_from: str | Device | None = None
) -> None:
    """Loads a table from a file or a server, in place of any earlier one. None, or an empty list, unloads.

    A list of tables is layered: a later one wins where both have an entry, and the bans of all hold.
    A broken table raises, and what was loaded stays. `sha256` refuses any table but the one with that content hash;
    for a list, it is a list too.
    `entries_from` names a device in the tables. Others of its kind use its entries where they have none of their own.
    With a process `group`, all its ranks must call this: its rank 0 reads, and all get those tables or that error.
    """
    layers = read_layers(path_or_url, sha256) if group is None else broadcast_layers(path_or_url, sha256, group)
    new = Layers(layers, _other_device(entries_from, layers)) if layers else None
    forget_warnings()
    switch(new)


def _other_device(name: str | Device | None, layers: list[Layer]) -> Device | None:
    if name is not None:
        return find_device(name, layers)
    try:
        return find_device(_entries_from, layers) if _entries_from else None
    except InputError as error:
        warn_once((ENTRIES_FROM, str(error)), f"{ENTRIES_FROM} is ignored: {error}")
        return None


def load_from_environment() -> None:
    """Loads FUSETUNE_CONFIGS. It is read at import, so that no kernel call ever waits for a file or the network."""
    global _entries_from
    _entries_from = os.environ.get(ENTRIES_FROM, "").strip()
    layers, failures = read_listed(os.environ.get(CONFIGS, ""))
    if failures:
        outcome = f"is loaded without {len(failures)} of its tables" if layers else "is ignored and the defaults apply"
        warn_once(CONFIGS, f"{CONFIGS} {outcome}: {'; '.join(failures)}")
    if layers:
        switch(Layers(layers, _other_device(None, layers)))


def share_with_children() -> None:
    """If all the tables are files, child processes load them too, with the same `entries_from`."""
    names = [os.path.expanduser(layer.name) for layer in _loaded.layers] if _loaded else []
    if all(map(os.path.isfile, names)):
        _export(CONFIGS, join_sources(map(os.path.abspath, names)))
        _export(ENTRIES_FROM, str(_loaded.entries_from) if _loaded and _loaded.entries_from else _entries_from)


def _export(variable: str, value: str) -> None:
    if value:
        os.environ[variable] = value
    else:
        os.environ.pop(variable, None)
