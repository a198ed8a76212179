"""What jobs call that the live release has no entry for, the costliest first."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from fusetune.plan.costs import call_cost, guessed_cost, is_empty
from fusetune.select.nearest import SOURCES
from fusetune.store.filters import matching
from fusetune.store.pushed import MAX_COUNT, Called
from fusetune.store.types import short_id
from fusetune_core.errors import unknown
from fusetune_core.lookup import Index, distance_to
from fusetune_core.shapes import launch_line, shape_line, untrusted_line
from fusetune_core.table import Table
from fusetune_core.types import Device, Problem

if TYPE_CHECKING:
    from fusetune.store import Release, Store
    from fusetune.store.recordings import Demand, RecordingRow

MISSES = ("nearest", "default")
_VIEWS = 16  # filtered lists that are kept


class Gap(NamedTuple):
    """Calls with no entry of their own. `share` is their part of the estimated cost of all the calls looked at."""

    called: Called
    distance: float | None  # in doublings, to the shape whose config they get; None if they get the default
    share: float

    @property
    def source(self) -> str:
        return "default" if self.distance is None else "nearest"

    def to_json(self) -> dict[str, Any]:
        problem, device, calls, work, unrepeatable = self.called
        head = {"problem": problem.to_json(), "device": device and device.to_json(), "calls": calls}
        cost = {"estimated_share": self.share, "estimated_from": "work" if work else "sizes"}
        return {**head, "source": self.source, "distance": self.distance, **cost, "unrepeatable": unrepeatable}


class Total(NamedTuple):
    problems: int
    calls: int
    estimated_share: float


@dataclass(frozen=True)
class Uncovered:
    """`totals` are by each of SOURCES. `kernels` and `devices` are all that there is to filter by."""

    release: Release | None
    recordings: Sequence[RecordingRow]
    kernels: Sequence[str]
    devices: Mapping[str, Device]
    totals: Mapping[str, Total]
    gaps: Sequence[Gap]


class _Lookups:
    """One release's answers. They stay true as recordings come and go, so a new recording costs only its own."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._indexes: dict[Device, Index] = {}
        self._distances: dict[Device, dict[str, float]] = {}

    def distances(self, device: Device, problems: Sequence[Problem]) -> list[float]:
        """Infinite for the default. A near shape counts even if its config breaks a constraint, which is code."""
        if device not in self.table.by_device:
            return [math.inf] * len(problems)
        if device not in self._indexes:
            self._indexes[device], self._distances[device] = Index(self.table, device), {}
        index, known = self._indexes[device], self._distances[device]
        for problem in problems:
            if problem.key not in known:
                entry = index.find(problem)
                known[problem.key] = math.inf if entry is None else distance_to(problem, entry.problem)
        return [known[problem.key] for problem in problems]


class _Comparison:
    """The recordings of one moment against one release."""

    def __init__(self, demand: Demand, release: Release | None, lookups: _Lookups) -> None:
        self.demand, self.release, self.lookups = demand, release, lookups
        costs = ((_cost(each), each) for each in demand.called if not is_empty(each.problem))
        self._ranked = sorted(costs, key=lambda pair: (-pair[0], pair[1].problem.key))
        self._kernels = sorted({each.problem.kernel for _, each in self._ranked})
        devices = {each.device for _, each in self._ranked if each.device} | set(lookups.table.by_device)
        self._devices = {short_id(device.key): device for device in sorted(devices, key=str)}
        self.view = lru_cache(_VIEWS)(self._view)

    def _view(self, kernel: str, device: str, source: str) -> Uncovered:
        devices = [self._devices[id_] for id_ in (matching(device, self._devices) if device else self._devices)]
        ranked = [(cost, each) for cost, each in self._ranked if kernel in ("", each.problem.kernel)]
        places: dict[Device | None, list[int]] = {}
        for at, (_, each) in enumerate(ranked):
            places.setdefault(each.device, []).append(at)
        distances: dict[int, float] = {}
        for own in places.keys() & {None, *devices}:
            problems = [ranked[at][1].problem for at in places[own]]
            answers = [self.lookups.distances(each, problems) for each in ([own] if own else devices)]
            best = map(min, zip([math.inf] * len(problems), *answers, strict=True))
            distances.update(zip(places[own], best, strict=True))
        whole = math.fsum(ranked[at][0] for at in distances)
        sums: dict[str, list[Any]] = {name: [0, 0, 0.0] for name in SOURCES}
        gaps = []
        for at in sorted(distances):
            (cost, called), distance = ranked[at], distances[at]
            found = "default" if distance == math.inf else "nearest" if distance else "exact"
            total = sums[found]
            total[:] = total[0] + 1, total[1] + called.calls, total[2] + cost
            if distance and source in ("", found):
                gaps.append(Gap(called, None if found == "default" else distance, cost / whole))
        totals = {name: Total(count, calls, min(cost / (whole or 1), 1)) for name, (count, calls, cost) in sums.items()}
        return Uncovered(self.release, self.demand.recordings, self._kernels, self._devices, totals, gaps)


_latest: WeakKeyDictionary[Store, _Comparison] = WeakKeyDictionary()
_comparing = threading.Lock()


def uncovered(store: Store, *, kernel: str = "", device: str = "", source: str = "") -> Uncovered:
    """`device` is an id or part of a name. Calls that name no device get the best that any chosen device has."""
    if source not in ("", *MISSES):
        raise unknown("source", source, MISSES)
    with _comparing:
        demand, release, held = store.recordings.demand(), store.releases.latest(), _latest.get(store)
        if held is None or held.demand is not demand or held.release != release:
            table = store.releases.table(release if demand.called else None)
            lookups = held.lookups if held and held.lookups.table is table else _Lookups(table)
            held = _latest[store] = _Comparison(demand, release, lookups)
        return held.view(kernel, device, source)


def recording_lines(store: Store, gaps: Sequence[Gap]) -> Iterator[str]:
    """The gaps as a recording, which `tune run` takes. No launch in it is repeated unless the user trusts it."""
    launches = dict(store.recordings.launches({gap.called.problem for gap in gaps}))
    for gap in gaps:
        problem, device, calls, _, unrepeatable = gap.called
        yield shape_line(problem, min(calls, MAX_COUNT), device)
        yield from (untrusted_line(problem, launch) for launch in launches.pop(problem, ()))
        if unrepeatable:
            yield launch_line(problem, unrepeatable)


def _cost(called: Called) -> float:
    return called.calls * (call_cost(*called.work) if called.work else guessed_cost(called.problem))
