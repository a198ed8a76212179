"""Every study's summary, held in memory and refreshed by reading only what has changed."""

import json
import sys
from collections import defaultdict, namedtuple
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from threading import RLock
from typing import Any, TypeVar, cast

from sqlalchemy import Connection, select

from fusetune.store import codec, queries
from fusetune.store.errors import NotFound
from fusetune.store.filters import Filter, devices_of, environments_of
from fusetune.store.schema import WITHDRAWN, studies
from fusetune.store.types import Rule, StudyRow, short_id
from fusetune_core.axes import Axis
from fusetune_core.types import Device, Environment, Problem

T = TypeVar("T")

_REMEMBERED = 32
_Stored = namedtuple("_Stored", studies.c.keys())  # type: ignore[misc]  # its fields are read far faster than a Row's
_statuses = lru_cache(4096)(json.loads)


@dataclass(frozen=True)
class Facets:
    """What there is to filter by. `values` holds each axis's values in order, `pass` and `dtype` included."""

    kernels: list[str]
    devices: dict[str, Device]
    environments: dict[str, Environment]
    axes: dict[str, Axis]
    values: dict[str, list[Any]]


class Catalog:
    """One moment of the database, which never changes. `rows` are sorted by kernel, device, problem and environment."""

    def __init__(self, rows: Sequence[StudyRow] = (), rules: Sequence[Rule] = (), revision: int = -1) -> None:
        self.rows, self.rules, self.revision = rows, rules, revision
        self._by_id = {row.id: row for row in rows}
        self._remembered: dict[Hashable, Any] = {}
        self._kept: dict[Hashable, Any] = {}
        self._lock = RLock()
        self._described: dict[tuple[str, str], tuple[Axis, ...]] = {}  # each list of axes, by kernel and its id
        self._defaults: dict[str, dict[str, Any]] = {}

    def refreshed(self, connection: Connection) -> "Catalog":
        revision = queries.last_number(connection)
        if revision == self.revision:
            return self
        if revision < self.revision:  # the database was restored from a backup
            return Catalog().refreshed(connection)
        stored = connection.execute(select(studies).where(studies.c.revision > self.revision))
        changed, rules = list(map(_Stored._make, stored)), queries.active_rules(connection)
        if not changed and rules == self.rules:
            self.revision = revision
            return self
        rows, found = dict(self._by_id), queries.studies_of(connection, changed)
        new = {(row.kernel, row.axes_id): s.axes for row, s in zip(cast(list[Any], changed), found, strict=True)}
        described, defaults = self._described | new, self._defaults
        if len(described) > len(self._described):
            defaults = _option_defaults(described)
            rows = {id_: replace(row, defaults=defaults[row.kernel]) for id_, row in rows.items()}
        for row, study in zip(cast(list[Any], changed), found, strict=True):
            names = sys.intern(study.problem.kernel), short_id(row.device), short_id(row.environment)
            summary = codec.decision_of(row.decision), _statuses(row.statuses), row.updated, row.seen, row.revision
            rows[row.id] = StudyRow(row.id, study, *(names + summary), "", defaults[names[0]], row.round_id)
            if row.seen == WITHDRAWN:
                del rows[row.id]
        ordered = list(rows.values())
        if any(id_ not in self._by_id for id_ in rows):
            ordered.sort(key=_order)
        catalog = Catalog(_mark_stale(ordered), rules, revision)
        catalog._described, catalog._defaults = described, defaults
        return catalog

    def get(self, id_: str) -> StudyRow:
        if id_ not in self._by_id:
            raise NotFound(f"there is no study {id_!r:.80}")
        return self._by_id[id_]

    def find(self, where: Filter | None = None) -> Sequence[StudyRow]:
        return self.rows if where is None else self.remember(("rows", where), lambda: where.apply(self.rows))

    def of_problem(self, problem: Problem) -> Sequence[StudyRow]:
        """One problem's studies, on every device and in every environment."""
        return self._by_problem.get(problem.key, ())

    @cached_property
    def _by_problem(self) -> Mapping[str, list[StudyRow]]:
        groups = defaultdict(list)
        for row in self.rows:
            groups[row.study.problem.key].append(row)
        return groups

    def facets(self, where: Filter | None = None) -> Facets:
        return self.remember(("facets", where), lambda: _facets(self.find(where)))

    def remember(self, key: Hashable, compute: Callable[[], T], *, keep: bool = False) -> T:
        """`compute()`, held while this catalog is current and, without `keep`, while `key` is among the last few."""
        with self._lock:
            held = self._kept if keep else self._remembered
            value = held.pop(key) if key in held else compute()
            held[key] = value
            if len(self._remembered) > _REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            return cast(T, value)


def _option_defaults(described: Mapping[tuple[str, str], Sequence[Axis]]) -> dict[str, dict[str, Any]]:
    """By kernel. A study from before an option existed does not list it, so the kernel's other studies are asked."""
    defaults: dict[str, dict[str, Any]] = {}
    for (kernel, _), axes in sorted(described.items(), key=lambda item: (len(item[1]), item[0])):
        defaults.setdefault(kernel, {}).update({axis.name: axis.default for axis in axes if axis.role != "size"})
    return defaults


def _order(row: StudyRow) -> tuple[Any, ...]:
    """Options are compared as text, since one may be a number in one problem and a word in the next."""
    p = row.study.problem
    return p.kernel, row.study.device.key, p.pass_ != "forward", p.dtype, p.sizes, p.key, row.environment_id


def _mark_stale(rows: list[StudyRow]) -> list[StudyRow]:
    """The current environment is the one last asked for. One with no winner yet does not displace an older one.

    A noisy winner does: the older results, quiet or not, are of other code.
    """
    seen: dict[tuple[str, str, str], float] = {}
    decided: dict[tuple[str, str, str], Environment] = {}
    keys = [(row.kernel, row.device_id, row.environment_id) for row in rows]
    for key, row in zip(keys, rows, strict=True):
        if row.seen > seen.get(key, -1.0):
            seen[key] = row.seen
        if row.decision is not None and key not in decided:
            decided[key] = row.study.environment
    current = {key[:2]: key for key in sorted(decided, key=lambda key: (seen[key], key))}
    causes: dict[tuple[str, str, str], str] = {}
    for index, (key, row) in enumerate(zip(keys, rows, strict=True)):
        if key not in causes:
            newest = current.get(key[:2], key)
            older = (seen[key], key) < (seen[newest], newest)
            causes[key] = row.study.environment.changes(decided[newest]) if older else ""
        if row.stale != causes[key]:
            rows[index] = replace(row, stale=causes[key])
    return rows


def _facets(rows: Sequence[StudyRow]) -> Facets:
    pairs: set[tuple[str, Any]] = set()
    kinds = {}
    for row in rows:
        problem = row.study.problem
        pairs.update((("pass", problem.pass_), ("dtype", problem.dtype)), problem.sizes)
        kinds[row.kernel, problem.options] = row
    for row in kinds.values():
        pairs.update(row.point.items())
    axes = {axis.name: axis for each in {id(r.study.axes): r.study.axes for r in rows}.values() for axis in each}
    values: dict[str, list[Any]] = {name: [] for name in axes}
    for name, value in sorted(pairs, key=lambda pair: (pair[0], isinstance(pair[1], str), pair[1])):
        values.setdefault(name, []).append(value)
    for name, axis in axes.items():
        rank = {choice: index for index, choice in enumerate(axis.choices)}
        values[name].sort(key=lambda value, rank=rank: rank.get(value, len(rank)))  # type: ignore[misc]
    return Facets(
        sorted({row.kernel for row in rows}),
        devices_of(rows),
        environments_of(rows),
        axes,
        {name: found for name, found in values.items() if found},
    )
