"""Reads the history of benchmarks. A database from before they existed has none."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import func, select

from fusetune.store import codec, queries
from fusetune.store.comparisons import with_runs
from fusetune.store.database import Database, is_current, rows_in
from fusetune.store.errors import NotFound
from fusetune.store.schema import comparisons, runs
from fusetune.store.types import Page, check_page, short_id
from fusetune_core.records import Commit, Comparison, Run
from fusetune_core.types import Device, Scalar, canonical

_c = comparisons.c


@dataclass(frozen=True)
class Series:
    """One benchmark on one device with one set of options. Times are only ever compared within a series."""

    id: str
    benchmark: str
    device: Device
    options: Mapping[str, Scalar] = field(hash=False)
    comparisons: int
    updated: float

    @property
    def device_id(self) -> str:
        return short_id(self.device.key)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "device": self.device.to_json(), "device_id": self.device_id}


class Heading(NamedTuple):
    """What places a comparison in its series, without its trials. `seq` loads the rest."""

    seq: int
    sha: str
    dirty: bool
    point_id: str
    noisy: bool
    committed: float
    created: float


class Benchmarks:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._names: dict[str, tuple[str, Device, Mapping[str, Scalar]]] = {}  # by series; they never change
        self.headings = lru_cache(4)(self._headings)  # a series that has grown is another key

    def at_commit(self, sha: str) -> list[tuple[Comparison, Run]]:
        """Every comparison at this full sha, on any device and dirty or not, oldest first."""
        query = select(comparisons).where(_c.sha == sha).order_by(_c.created, _c.seq)
        with self._database.read() as connection:
            if not is_current(connection):
                return []
            return with_runs(connection, connection.execute(query.where(queries.live(connection, _c.run_id))))

    def series(self) -> list[Series]:
        """Sorted by benchmark, device and options."""
        found = self._series()
        return sorted(found, key=lambda each: (each.benchmark, each.device.key, canonical(each.options)))

    def get(self, series_id: str) -> Series:
        for series in self._series(_c.series_id == series_id):
            return series
        raise NotFound(f"there is no benchmark series {series_id!r:.80}")

    def _series(self, *where: Any) -> list[Series]:
        query = select(_c.series_id, func.count(), func.max(_c.created), func.min(_c.seq)).where(*where)
        with self._database.read() as connection:
            if not is_current(connection):
                return []
            groups = connection.execute(query.where(queries.live(connection, _c.run_id)).group_by(_c.series_id)).all()
            firsts = [first for id_, *_, first in groups if id_ not in self._names]
            named = select(_c.series_id, _c.body, runs.c.device).join(runs)
            for id_, text, device in rows_in(connection, named, _c.seq, firsts):
                body = json.loads(text)
                self._names[id_] = body["benchmark"], codec.device_of(device), body["options"]
        return [Series(id_, *self._names[id_], count, updated) for id_, count, updated, _ in groups]

    def _headings(self, series: Series) -> Sequence[Heading]:
        """Those of every comparison in a series, in the order in which they were stored."""
        query = select(*(_c[name] for name in Heading._fields)).where(_c.series_id == series.id)
        with self._database.read() as connection:
            return sorted(map(Heading._make, connection.execute(query.where(queries.live(connection, _c.run_id)))))

    def load(self, headings: Iterable[Heading]) -> dict[int, tuple[Comparison, Run]]:
        """By `seq`."""
        with self._database.read() as connection:
            rows = list(rows_in(connection, select(comparisons), _c.seq, {each.seq for each in headings}))
            return dict(zip((row.seq for row in rows), with_runs(connection, rows), strict=True))

    def commits(self, headings: Iterable[Heading]) -> dict[int, Commit]:
        """By `seq`. No samples are read."""
        with self._database.read() as connection:
            rows = rows_in(connection, select(_c.seq, _c.body), _c.seq, {each.seq for each in headings})
            return {seq: Commit(**json.loads(body)["commit"]) for seq, body in rows}

    def page(self, series: Series, *, offset: int = 0, limit: int = 100) -> Page[Comparison]:
        """Every comparison in a series, in the order in which they were stored."""
        check_page(offset, limit)
        headings = self.headings(series)
        loaded = self.load(headings[offset : offset + limit])
        return Page([loaded[seq][0] for seq in sorted(loaded)], len(headings), offset, limit)
