"""Several tables used as one, in which a device may also use another's entries."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from fusetune_core.errors import InputError
from fusetune_core.lookup import Added, Bans, Index
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config, Device, Problem


class Layer(NamedTuple):
    table: Table
    name: str


class Found(NamedTuple):
    entry: Entry
    config: Config  # the entry's, rescaled if the entry is another device's
    layer: str


class Layers:
    """A later layer's entry comes before an earlier one's, and every layer's bans hold.

    A device of the same kind as `entries_from` uses that device's entries where it has no usable one of its own.
    """

    def __init__(self, layers: Sequence[Layer], entries_from: Device | None = None) -> None:
        self.layers, self.entries_from = tuple(layers), entries_from
        self.name = " + ".join(layer.name for layer in layers)
        self._tables = [layer.table for layer in layers]
        self._indexes = {device: Index(self._tables, device) for device in devices_of(layers)}
        self._bans: dict[Device, Bans] = {}

    @cached_property
    def table(self) -> Table:
        """One table with every ban, and the last layer's entry for each problem and device."""
        if len(self._tables) == 1:
            return self._tables[0]
        entries = {entry.place: entry for table in self._tables for entry in table.entries}
        return Table(entries.values(), (ban for table in self._tables for ban in table.bans))

    def serves(self, device: Device) -> bool:
        """Whether there are any entries that this device may use."""
        return device in self._indexes or self._other(device) is not None

    def bans(self, device: Device) -> Bans:
        """The device's bans and those of `entries_from`. The device's own entries are subject only to its own."""
        if device not in self._bans:
            every = (ban for table in self._tables for ban in table.bans)
            self._bans[device] = Bans(every, [device, self._other(device) or device])
        return self._bans[device]

    def find(
        self,
        problem: Problem,
        device: Device,
        valid: Callable[[Config], bool] = lambda _: True,
        *,
        repeatable_only: bool = False,
        added: Added | None = None,
        rescale: Callable[[Config, int], Config] = lambda config, units: config,
    ) -> Found | None:
        """The device's own exact or nearest entry, else that of `entries_from`, else None for the default.

        `rescale` fits a config that was tuned with so many units to this device.
        """
        own = self._indexes.get(device)
        if own and (entry := own.find(problem, valid, repeatable_only=repeatable_only, added=added)):
            return Found(entry, entry.config, self._name_of(entry))
        if (other := self._other(device)) is None:
            return None
        bans = self.bans(device)

        def usable(config: Config) -> bool:
            config = rescale(config, other.units)
            return valid(config) and not bans.cover(problem, config, added=added)

        entry = self._indexes[other].find(problem, usable, repeatable_only=repeatable_only, added=added, bans=bans)
        return None if entry is None else Found(entry, rescale(entry.config, other.units), self._name_of(entry))

    def _name_of(self, entry: Entry) -> str:
        for table, name in self.layers[:0:-1]:
            at = bisect_left(table.entries, entry.place, key=attrgetter("place"))
            if at < len(table.entries) and table.entries[at] is entry:
                return name
        return self.layers[0].name

    def _other(self, device: Device) -> Device | None:
        other = self.entries_from
        return other if other in self._indexes and other != device and other.kind == device.kind else None


def devices_of(layers: Iterable[Layer]) -> list[Device]:
    return sorted({device for layer in layers for device in layer.table.by_device}, key=str)


def listed_devices(layers: Iterable[Layer]) -> str:
    return ", ".join(map(str, devices_of(layers))) or "no entries"


def find_device(name: str | Device, layers: Sequence[Layer]) -> Device:
    """The one device in the layers that has this name, or else has all its words. `x8` stands for `×8`."""
    devices, wanted = devices_of(layers), _words(str(name))
    found = (
        [device for device in devices if wanted == _words(str(device))]
        or [device for device in devices if wanted and wanted == _words(device.name)]
        or [device for device in devices if wanted and set(wanted) <= set(_words(str(device)))]
    )
    if len(found) != 1:
        count = f"{len(found)} devices" if found else "no device"
        raise InputError(
            f"{str(name)!r:.200} matches {count} in {' + '.join(layer.name for layer in layers)}. "
            f"Give whole words that only one device's name has. It holds: {listed_devices(layers)}"
        )
    return found[0]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold().replace("×", " x"))
