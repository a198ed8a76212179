"""The table that this process has loaded."""

import os
import re
from collections.abc import Callable
from typing import Any

from fusetune_core.errors import InputError, TableError
from fusetune_core.lookup import Index
from fusetune_core.table import Table
from fusetune_core.types import Device
from fusetune_kernels.runtime.warnings import forget_warnings, warn_once


class Loaded:
    """A table, indexed for each device that it holds."""

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = table, name
        self._indexes = {device: Index(table, device) for device in table.by_device}

    def index(self, device: Device) -> Index:
        if device not in self._indexes:
            self._indexes[device] = Index(self.table, device)
        index = self._indexes[device]
        if not index and device.kind != "meta":
            held = ", ".join(sorted(map(str, self.table.by_device))) or "no entries"
            warn_once(device, f"{self.name} has nothing for {device}, so the defaults apply. It holds: {held}")
        return index


_loaded: Loaded | None = None
on_change: list[Callable[[], None]] = []


def loaded() -> Loaded | None:
    return _loaded


def install(table: Table | None, name: str = "the table") -> None:
    """Makes `table` the one that every later call uses."""
    forget_warnings()
    switch(None if table is None else Loaded(table, name))


def switch(to: Loaded | None) -> None:
    """Goes back to what `loaded` returned. Every later call looks its config up again."""
    global _loaded
    _loaded = to
    for forget in on_change:
        forget()


def load_configs(path_or_url: str | os.PathLike[str] | None, *, group: Any = None, sha256: str | None = None) -> None:
    """Loads a table from a file or a server, in place of any earlier one. None unloads.

    A broken table raises, and the earlier one stays. `sha256` refuses any table but the one with that content hash.
    With a process `group`, all its ranks must call this: its rank 0 reads, and all get that table or that error.
    """
    install(*(_read(path_or_url, sha256) if group is None else _broadcast(path_or_url, sha256, group)))


def _read(source: str | os.PathLike[str] | None, sha256: str | None) -> tuple[Table | None, str]:
    if source is None:
        return None, ""
    if sha256 is not None:
        sha256 = str(sha256).strip().lower()
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            raise TableError(f"sha256 must be the 64 hexadecimal digits on a table's second line, not {sha256!r:.80}")
    name = os.fspath(source)
    if name.strip().lower().startswith(("http://", "https://")):
        from fusetune_kernels.runtime.fetch import fetch, shown  # a job that reads a file need not import HTTP and TLS

        table, name = fetch(name.strip(), sha256), shown(name.strip())
    else:
        table = Table.read(name)
    if sha256 not in (None, table.sha256):
        raise TableError(f"{name} has sha256 {table.sha256}, not the {sha256} that was asked for")
    return table, name


def _broadcast(source: str | os.PathLike[str] | None, sha256: str | None, group: Any) -> tuple[Table | None, str]:
    import torch.distributed as dist

    rank = dist.get_rank(group)
    if rank < 0:
        raise InputError(f"rank {dist.get_rank()} is not in the group that it gave to load_configs")
    message: list[Any] = [None, "", None]  # the table's text, its name, and why there is none
    if rank == 0:
        try:
            table, name = _read(source, sha256)
            message = [None if table is None else table.dumps(), name, None]
        except Exception as error:  # whatever it is, the other ranks must not be left waiting
            message[2] = str(error) or type(error).__name__
    dist.broadcast_object_list(message, group=group, group_src=0)
    text, name, failure = message
    if failure is not None:
        raise TableError(f"rank 0 of the group could not load the table: {failure}")
    return None if text is None else Table.loads(text, name), name


def load_from_environment() -> None:
    """Loads FUSETUNE_CONFIGS. It is read at import, so that no kernel call ever waits for a file or the network."""
    if named := os.environ.get("FUSETUNE_CONFIGS", "").strip():
        try:
            load_configs(named)
        except TableError as error:
            warn_once("FUSETUNE_CONFIGS", f"FUSETUNE_CONFIGS is ignored and the defaults apply: {error}")
