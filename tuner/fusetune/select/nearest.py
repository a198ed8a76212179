"""How well a table serves shapes that it does not hold: the nearest-shape rule's regret, and a job's coverage."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from fusetune.select.export import build_table, exported_rows
from fusetune.stats.verdict import Comparisons
from fusetune_core.lookup import Index, distance_to
from fusetune_core.records import Study
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config, Device, Problem

if TYPE_CHECKING:
    from fusetune.store import Filter, Store, StudyRow

SOURCES = ("exact", "nearest", "default")


class LeftOut(NamedTuple):
    """What a problem would get if its own entry were left out.

    `outcome` is `measured`; `untried` if the nearest shape's config was never timed quietly here; `failed` if it
    fails here; or `alone` if no shape is near enough. If measured, `regret` is its time over the best time, minus 1.
    """

    problem: Problem
    nearest: Entry | None
    outcome: str
    regret: float | None = None

    @property
    def lender(self) -> Entry | None:
        """The name of `nearest` in release 0.1.0."""
        return self.nearest


@dataclass(frozen=True)
class Regret:
    """One kernel on one device. The figures are over the measured cases only, so read them with `outcomes`."""

    kernel: str
    device: Device
    cases: list[LeftOut]

    loans = property(lambda self: self.cases)  # its name in release 0.1.0

    @property
    def outcomes(self) -> dict[str, int]:
        counts = Counter(case.outcome for case in self.cases)
        return {outcome: counts[outcome] for outcome in ("measured", "untried", "failed", "alone")}

    @property
    def median(self) -> float | None:
        known = [case.regret for case in self.cases if case.regret is not None]
        return statistics.median(known) if known else None

    @property
    def worst(self) -> float | None:
        return max((case.regret for case in self.cases if case.regret is not None), default=None)

    def to_json(self) -> dict[str, Any]:
        figures = {"median": self.median, "worst": self.worst, "problems": len(self.cases)}
        return {"kernel": self.kernel, "device": self.device.to_json(), **figures, **self.outcomes}


def regret(store: Store, where: Filter | None = None) -> list[Regret]:
    """Leaves each entry of the exported table out in turn, and finds the cost of the config that lookup then gives."""
    rows = {(row.study.device, row.study.problem): row for row in exported_rows(store.catalog(), where)}
    table = build_table(store, where)
    families: dict[object, list[Entry]] = defaultdict(list)
    for entry in table.entries:
        families[entry.device, entry.problem.family].append(entry)
    cases: dict[tuple[str, Device], list[LeftOut]] = defaultdict(list)
    for family in families.values():
        for entry in family:
            if row := rows.get((entry.device, entry.problem)):
                nearest = nearest_entry(row.study, Table((other for other in family if other is not entry), table.bans))
                cases[entry.problem.kernel, entry.device].append(_cost(store, row, entry.config, nearest))
    return [Regret(*key, cases[key]) for key in sorted(cases, key=lambda key: (key[0], key[1].key))]


def nearest_entry(study: Study, table: Table) -> Entry | None:
    """Returns the entry that lookup gives. A space's constraint is code, so only its value lists are checked."""

    def valid(config: Config) -> bool:
        space = study.spaces.get(config.implementation)
        return space is not None and all(value in space.get(name, ()) for name, value in config.values)

    return Index(table, study.device).find(study.problem, valid)


def _cost(store: Store, row: StudyRow, own: Config, nearest: Entry | None) -> LeftOut:
    problem = row.study.problem
    if nearest is None:
        return LeftOut(problem, None, "alone")
    if row.noise:
        return LeftOut(problem, nearest, "untried")
    if nearest.config == own:
        return LeftOut(problem, nearest, "measured", 0.0)
    times = store.times([row.id], quiet_only=True)[row.id]
    if nearest.config not in times:
        return LeftOut(problem, nearest, "untried")
    theirs, best = times[nearest.config], times.get(own)
    if theirs is None or best is None:
        return LeftOut(problem, nearest, "failed")
    usable = (each for each in reversed(store.rounds(row.id)) if not (each.noise or each.pruned))
    for comparisons in map(Comparisons, usable):
        if own in comparisons.times and nearest.config in comparisons.times:
            return LeftOut(problem, nearest, "measured", comparisons.speedup(own, nearest.config).value - 1)
    return LeftOut(problem, nearest, "measured", theirs / best - 1)


@dataclass(frozen=True)
class Coverage:
    """How a table answers one kernel's recorded calls on one device. Counts are by each of SOURCES."""

    kernel: str
    device: Device
    calls: dict[str, int]
    problems: dict[str, int]
    missed: list[tuple[Problem, int]]  # those left to the default, the most called first

    @property
    def shares(self) -> dict[str, float]:
        return {source: count / sum(self.calls.values()) for source, count in self.calls.items()}

    def to_json(self) -> dict[str, Any]:
        missed = [{"problem": problem.to_json(), "count": count} for problem, count in self.missed]
        return {**vars(self), "device": self.device.to_json(), "missed": missed, **self.shares}


def coverage(table: Table, shapes: Mapping[Problem, int], devices: Sequence[Device]) -> Iterator[Coverage]:
    """A near shape counts even if, in the job, its config turns out to break a constraint of the space."""
    for device in devices:
        index = Index(table, device)
        for kernel in sorted({problem.kernel for problem in shapes}):
            found = Coverage(kernel, device, dict.fromkeys(SOURCES, 0), dict.fromkeys(SOURCES, 0), [])
            for problem, count in sorted(shapes.items(), key=lambda item: -item[1]):
                if problem.kernel == kernel:
                    entry = index.find(problem)
                    source = (
                        "default" if entry is None else "nearest" if distance_to(problem, entry.problem) else "exact"
                    )
                    found.calls[source] += count
                    found.problems[source] += 1
                    if entry is None:
                        found.missed.append((problem, count))
            yield found
