"""Finds the table's entry for a problem. Lookup is pure, so that every rank picks the same config."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import add
from typing import Any

from fusetune_core.table import Ban, Entry, Table
from fusetune_core.types import Config, Device, Params, Problem

MAX_DISTANCE = 4.0  # doublings, summed over the sizes

Added = Callable[[str], Params]  # from an implementation's name to its space's `added`


def _doublings(x: float, y: float) -> float:
    return 0.0 if x == y else math.log2(x / y if x > y else y / x) if x and y else math.inf


def distance(a: Problem, b: Problem) -> float:
    """Returns the sum of |log2 ratio| over the sizes. Infinite if the problems differ in anything else."""
    if a.family != b.family:
        return math.inf
    return sum(_doublings(x, y) for (_, x), (_, y) in zip(a.sizes, b.sizes, strict=True))


def _axis_names(problem: Problem) -> frozenset[str]:
    return frozenset(name for name, _ in problem.sizes + problem.options)


def _only(problem: Problem, names: Collection[str]) -> Problem:
    sizes = tuple(pair for pair in problem.sizes if pair[0] in names)
    return replace(problem, sizes=sizes, options=tuple(pair for pair in problem.options if pair[0] in names))


def distance_to(problem: Problem, stored: Problem) -> float:
    """`distance` over the axes that `stored` has: it may be from before the kernel gained the others. 0 is exact."""
    return 0.0 if problem == stored else distance(_only(problem, _axis_names(stored)), stored)


class Bans:
    """The bans that hold on any of `devices`."""

    def __init__(self, bans: Iterable[Ban], devices: Collection[Device]) -> None:
        self._problems: dict[tuple[str, str], dict[Config, list[Problem | None]]] = defaultdict(dict)
        for ban in bans:
            if ban.device is None or ban.device in devices:
                self._problems[ban.kernel, ban.config.implementation].setdefault(ban.config, []).append(ban.problem)

    def cover(self, problem: Problem, config: Config, *, nearest: bool = False, added: Added | None = None) -> bool:
        """A ban on one problem also applies at its other sizes, if the config came from the `nearest` shape.

        With `added`, a config from before its space gained a parameter is the same as one that names the implied value.
        """
        for banned in self._problems_of(problem.kernel, config, added):
            if banned is None:
                return True
            named = _only(problem, _axis_names(banned))
            if named == banned or (nearest and named.family == banned.family):
                return True
        return False

    def _problems_of(self, kernel: str, config: Config, added: Added | None) -> Iterator[Problem | None]:
        by_config = self._problems.get((kernel, config.implementation), {})
        if by_config and added and (implied := added(config.implementation)):
            whole = {**implied, **config.params}
            for banned, problems in by_config.items():
                if {**implied, **banned.params} == whole:
                    yield from problems
        else:
            yield from by_config.get(config, ())


class _Family:
    """Entries that differ only in their sizes: the last layer's first, and each layer's in its table's order."""

    def __init__(self) -> None:
        self.by_sizes: dict[object, Entry] = {}

    @cached_property
    def _columns(self) -> tuple[list[Entry], list[tuple[list[Any], set[Any]]]]:
        entries = list(self.by_sizes.values())
        columns = [[entry.problem.sizes[i][1] for entry in entries] for i in range(len(entries[0].problem.sizes))]
        return entries, [(column, set(column)) for column in columns]

    def nearest(self, problem: Problem) -> Iterator[Entry]:
        """The entries within MAX_DISTANCE, the nearest first."""
        entries, columns = self._columns
        totals = [0.0] * len(entries)
        for (_, size), (column, values) in zip(problem.sizes, columns, strict=True):
            if values != {size}:
                apart = {value: _doublings(size, value) for value in values}
                totals = list(map(add, totals, map(apart.__getitem__, column)))
        if (least := min(totals)) <= MAX_DISTANCE:
            yield entries[totals.index(least)]  # usually the answer, so the rest need no ranking
            near = [(total, i) for i, total in enumerate(totals) if total <= MAX_DISTANCE]
            heapq.heapify(near)
            while near:
                yield entries[heapq.heappop(near)[1]]


class Index:
    """One device's part of a table, arranged for lookup. Of several tables, a later one's entry is tried first."""

    def __init__(self, table: Table | Sequence[Table], device: Device) -> None:
        layers = [table] if isinstance(table, Table) else table
        self._families: dict[object, _Family] = defaultdict(_Family)
        self._beneath: dict[Problem, list[Entry]] = {}  # earlier layers' entries, where a later one has one too
        for layer in reversed(layers):
            for entry in layer.by_device.get(device, ()):
                if self._families[entry.problem.family].by_sizes.setdefault(entry.problem.sizes, entry) is not entry:
                    self._beneath.setdefault(entry.problem, []).append(entry)
        axes = defaultdict(set)
        for family in self._families.values():
            problem = next(iter(family.by_sizes.values())).problem
            axes[problem.kernel].add(_axis_names(problem))
        self._axes = {
            kernel: sorted(sets, key=lambda names: (-len(names), sorted(names))) for kernel, sets in axes.items()
        }
        self._bans = Bans((ban for layer in layers for ban in layer.bans), [device])

    def __bool__(self) -> bool:
        return bool(self._families)

    def find(
        self,
        problem: Problem,
        valid: Callable[[Config], bool] = lambda _: True,
        *,
        repeatable_only: bool = False,
        added: Added | None = None,
        bans: Bans | None = None,
    ) -> Entry | None:
        """Returns the exact entry, else the nearest usable one within MAX_DISTANCE, else None for the default.

        `bans` take the place of this device's own, for a call on another device.
        """
        invalid, banned = set(), (bans or self._bans).cover
        for top, nearest in self._candidates(problem):
            for entry in (top, *self._beneath.get(top.problem, ())) if self._beneath else (top,):
                if entry.config in invalid or (repeatable_only and not entry.repeatable):
                    continue
                if not banned(problem, entry.config, nearest=nearest, added=added) and valid(entry.config):
                    return entry
                invalid.add(entry.config)
        return None

    def _candidates(self, problem: Problem) -> Iterator[tuple[Entry, bool]]:
        """Exact entries, then those of other sizes. Of each, the ones that name more of the problem's axes go first."""
        found = []
        for named in self._names_for(problem):
            if family := self._families.get(named.family):
                found.append((family, named))
                if entry := family.by_sizes.get(named.sizes):
                    yield entry, False
        for family, named in found:
            for entry in family.nearest(named):
                yield entry, True

    def _names_for(self, problem: Problem) -> Iterator[Problem]:
        """The problem, and then what it was called before its kernel gained an axis."""
        yield problem
        own = _axis_names(problem)
        yield from (_only(problem, names) for names in self._axes.get(problem.kernel, ()) if names < own)

    def banned(self, problem: Problem, config: Config, *, nearest: bool = False, added: Added | None = None) -> bool:
        return self._bans.cover(problem, config, nearest=nearest, added=added)
