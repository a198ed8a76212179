"""The table that jobs load: sorted JSON, one entry a line, with a format number and a content hash."""

import hashlib
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any, Self

from fusetune_core.errors import TableError
from fusetune_core.files import write_atomically
from fusetune_core.types import Config, Device, Environment, Problem, canonical, spell

FORMAT = 1
MAX_BYTES = 256 * 2**20


def measured(value: Any) -> float | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf
    ):
        raise ValueError(f"a time or a speed-up must be a positive number, not {value!r:.50}")
    return value


@dataclass(frozen=True)
class Entry:
    """The chosen config for one problem on one device. The figures are for people and `tune check`, not for lookup."""

    problem: Problem
    device: Device
    environment: Environment
    config: Config
    repeatable: bool = True
    time_us: float | None = None
    speedup: float | None = None  # over the default, in the round that chose it
    pinned: bool = False

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            Problem.from_json(data["problem"]),
            Device.from_json(data["device"]),
            Environment.from_json(data["environment"]),
            Config.from_json(data["config"]),
            bool(data["repeatable"]),
            measured(data["time_us"]),
            measured(data["speedup"]),
            bool(data["pinned"]),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "problem": self.problem.to_json(),
            "device": self.device.to_json(),
            "environment": self.environment.to_json(),
            "config": self.config.to_json(),
            "repeatable": self.repeatable,
            "time_us": self.time_us,
            "speedup": self.speedup,
            "pinned": self.pinned,
        }

    @cached_property
    def place(self) -> str:
        """Its device and problem. A table has one entry for each place, in this order."""
        return self.device.key + self.problem.key

    @cached_property
    def line(self) -> str:
        """`canonical(self.to_json())`, several times faster, from the keys that its parts have cached."""
        speedup, time_us = ("null" if each is None else str(each) for each in (self.speedup, self.time_us))
        return (
            f'{{"config":{self.config.key},"device":{self.device.key},"environment":{self.environment.key},'
            f'"pinned":{spell(self.pinned)},"problem":{self.problem.key},"repeatable":{spell(self.repeatable)},'
            f'"speedup":{speedup},"time_us":{time_us}}}'
        )


@dataclass(frozen=True)
class Ban:
    """A config that lookup must not give. Without a problem or a device it holds for all of them."""

    kernel: str
    config: Config
    problem: Problem | None = None
    device: Device | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        problem = None if data["problem"] is None else Problem.from_json(data["problem"])
        device = None if data["device"] is None else Device.from_json(data["device"])
        return cls(str(data["kernel"]), Config.from_json(data["config"]), problem, device)

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "config": self.config.to_json(),
            "problem": self.problem.to_json() if self.problem else None,
            "device": self.device.to_json() if self.device else None,
        }


class Table:
    """Entries and bans in a fixed order, so that the same content always gives the same bytes."""

    def __init__(self, entries: Iterable[Entry] = (), bans: Iterable[Ban] = ()) -> None:
        self.entries = tuple(sorted(entries, key=attrgetter("place")))
        self.bans = tuple(sorted(set(bans), key=lambda ban: canonical(ban.to_json())))
        if len({entry.place for entry in self.entries}) != len(self.entries):
            raise ValueError("two entries are for the same problem and device")

    @cached_property
    def by_device(self) -> Mapping[Device, Sequence[Entry]]:
        return {device: list(entries) for device, entries in groupby(self.entries, attrgetter("device"))}

    @property
    def opening(self) -> str:
        """The hashed text that comes before the first entry."""
        bans = ",".join(f"\n{canonical(ban.to_json())}" for ban in self.bans)
        return f'"bans":[{bans}\n],\n"entries":['

    @cached_property
    def _body(self) -> str:
        entries = "\n" * bool(self.entries) + ",\n".join([entry.line for entry in self.entries])
        return f"{self.opening}{entries}\n]"

    @cached_property
    def sha256(self) -> str:
        """The hash of the content. Line endings and indentation do not change it."""
        return hashlib.sha256(self._body.encode()).hexdigest()

    def dumps(self) -> str:
        return f'{{"format":{FORMAT},\n"sha256":"{self.sha256}",\n{self._body}}}\n'

    def write(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.dumps().encode())

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Table":
        try:
            with open(os.path.expanduser(path), "rb") as file:
                if not file.seekable():
                    return cls.loads(file.read(MAX_BYTES + 1), str(path))
                return _load(file, str(path))
        except OSError as error:
            raise TableError(f"cannot read the table {path}: {error.strerror}") from None

    @classmethod
    def loads(cls, raw: bytes | str, name: str = "the table") -> "Table":
        data = raw.encode(errors="replace") if isinstance(raw, str) else raw
        return _load(io.BufferedReader(io.BytesIO(data)), name)  # type: ignore[arg-type]


def _load(file: io.BufferedReader, name: str) -> Table:
    from fusetune_core.table_reader import read_table  # it builds the classes above

    if file.seek(0, os.SEEK_END) > MAX_BYTES:
        raise TableError(f"{name} is larger than a table may be ({MAX_BYTES >> 20} MiB)")
    file.seek(0)
    return read_table(file, name)
