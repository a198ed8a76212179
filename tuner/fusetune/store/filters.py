"""Filters studies by kernel, device, environment, axes and state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fusetune.store.types import StudyRow
from fusetune_core.axes import Axis, dtype_name
from fusetune_core.errors import InputError, unknown
from fusetune_core.types import Device, Environment, spell

STATES: dict[str, Callable[[StudyRow], bool]] = {
    "current": lambda row: not row.stale,
    "stale": lambda row: bool(row.stale),
    "failing": lambda row: not row.stale and row.failures > 0,
    "undecided": lambda row: not row.stale and row.decision is None,
    "pinned": lambda row: not row.stale and row.decision is not None and row.decision.pinned,
    "noisy": lambda row: not row.stale and bool(row.noise),
}


@dataclass(frozen=True)
class Filter:
    """An empty field matches everything.

    `device` and `environment` are ids, or any part of the name. `axes` gives each axis the values that it may have,
    spelled as in a spec; `pass` and `dtype` are axes too, and an option that a problem omits has its default.
    `state` is one of STATES.
    """

    kernel: str = ""
    device: str = ""
    environment: str = ""
    axes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    state: str = ""

    def __post_init__(self) -> None:
        if self.state and self.state not in STATES:
            raise unknown("state", self.state, STATES)

    def __hash__(self) -> int:
        return hash((self.kernel, self.device, self.environment, self.state, tuple(sorted(self.axes))))

    def apply(self, rows: Sequence[StudyRow]) -> Sequence[StudyRow]:
        if self.kernel:
            rows = [row for row in rows if row.kernel == self.kernel]
        if self.device:
            ids = matching(self.device, devices_of(rows))
            rows = [row for row in rows if row.device_id in ids]
        if self.environment:
            ids = matching(self.environment, environments_of(rows))
            rows = [row for row in rows if row.environment_id in ids]
        if self.state:
            rows = list(filter(STATES[self.state], rows))
        for name, values in self.axes.items():
            if values:
                accepts = _acceptor([values] if isinstance(values, str) else values)
                rows = [row for row in rows if accepts(row.value(name))]
        return rows


def devices_of(rows: Iterable[StudyRow]) -> dict[str, Device]:
    """By id. Only one row's study is read for each, which is most of the cost over many rows."""
    one_each = {row.device_id: row for row in rows}
    return {id_: row.study.device for id_, row in one_each.items()}


def environments_of(rows: Iterable[StudyRow]) -> dict[str, Environment]:
    one_each = {row.environment_id: row for row in rows}
    return {id_: row.study.environment for id_, row in one_each.items()}


def matching(given: str, named: Mapping[str, object]) -> set[str]:
    """The id itself, else those with exactly this name, else those whose names contain it."""
    text = given.strip().lower()
    if text in named:
        return {text}
    exact = {id_ for id_, each in named.items() if text in (str(each).lower(), getattr(each, "name", "").lower())}
    return exact or {id_ for id_, each in named.items() if text in str(each).lower()}


def means(given: object, value: Any) -> bool:
    """Whether `given` is a way to spell `value`."""
    if isinstance(value, str):
        return dtype_name(spell(given)) == dtype_name(value)
    try:
        parsed = Axis("", value if isinstance(value, bool) else 0.0, "option").parse(given)
    except InputError:
        return False
    return bool(parsed == value) or spell(given) == spell(value)


def _acceptor(values: Iterable[Any]) -> Callable[[Any], bool]:
    return cache(lambda value: value is not None and any(means(given, value) for given in values))
