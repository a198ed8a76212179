"""A benchmark's series in the order of its commits: which result stands at each, and what it is judged against."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fusetune.select.benchmarks import FIELDS, Change, Row, changes, rows_of
from fusetune.store import NotFound, Store
from fusetune.store.benchmarks import Heading, Series
from fusetune_core.errors import InputError
from fusetune_core.records import PEAK_BYTES, Commit, Comparison, Run

NO_COMMIT = "none"
_DIRTY = "-dirty"


@dataclass
class Version:
    """A commit, the uncommitted changes on top of one, or all that was measured outside git."""

    sha: str
    dirty: bool
    standing: dict[str, Heading] = field(default_factory=dict)  # by point: the newest quiet result, else the newest

    @property
    def id(self) -> str:
        return self.sha + _DIRTY * self.dirty or NO_COMMIT

    @property
    def newest(self) -> Heading:
        return max(self.standing.values(), key=lambda each: (each.created, each.seq))


class Result(NamedTuple):
    """One point at one version. `base` is the commit that its `changes` are from."""

    version: Version
    point_id: str
    comparison: Comparison
    run: Run
    base: Commit | None
    changes: Sequence[Change]

    @property
    def axes(self) -> list[str]:
        return [_axis_key(name) for name in self.comparison.point]

    def rows(self) -> list[Row]:
        """Any node may have sent it, so an axis may be named like a row's field, and a note may hold anything."""
        point = dict(zip(self.axes, self.comparison.point.values(), strict=True))
        rows = rows_of(replace(self.comparison, point=point), self.run)
        return [row | {PEAK_BYTES: None} if isinstance(row[PEAK_BYTES], str) else row for row in rows]

    def to_json(self) -> dict[str, Any]:
        comparison = self.comparison
        return {
            "id": comparison.id,
            "run_id": comparison.run_id,
            "created": comparison.created,
            "commit_id": self.version.id,
            "commit": comparison.commit.to_json(),
            "point_id": self.point_id,
            "point": dict(comparison.point),
            "noisy": bool(comparison.noise),
            "rows": self.rows(),
            "base": self.base and self.base.to_json(),
            "changes": [each.to_json() for each in self.changes],
        }


class Timeline:
    """`versions` are in the order of commit times, each commit before the changes on top of it."""

    def __init__(self, store: Store, series: Series) -> None:
        self._benchmarks, headings = store.benchmarks, store.benchmarks.headings(series)
        found: dict[tuple[str, bool], Version] = {}
        times: dict[str, tuple[float, float]] = {}  # commits of the same second go in the order of measurement
        for each in sorted(headings, key=lambda each: (not each.noisy, each.created)):
            if (key := (each.sha, each.dirty and bool(each.sha))) not in found:
                found[key] = Version(*key)
            found[key].standing[each.point_id] = each
            when = each.committed if each.sha else each.created, each.created
            times[each.sha] = min(times.get(each.sha, when), when)
        self.versions = sorted(found.values(), key=lambda each: (times[each.sha], each.sha, each.dirty))
        self._places = {each.id: at for at, each in enumerate(self.versions)}
        self._points = {id_: at for at, id_ in enumerate(dict.fromkeys(each.point_id for each in headings))}

    def version(self, wanted: str = "") -> Version:
        """By its id, with the sha in full or cut short. By default, the one that was measured last."""
        if not wanted:
            return max(reversed(self.versions), key=lambda each: each.newest.created)
        if wanted in self._places:
            return self.versions[self._places[wanted]]
        start, dirty = wanted.removesuffix(_DIRTY).lower(), wanted.endswith(_DIRTY)
        found = [each for each in self.versions if each.sha.startswith(start) and each.dirty == dirty]
        if len(found) > 1:
            raise InputError(f"{len(found)} commits begin with {start!r:.80}: give more digits")
        if not found:
            raise NotFound(f"this benchmark was not measured at the commit {wanted!r:.80}")
        return found[0]

    def across_sizes(self, version: Version) -> list[tuple[Version, str]]:
        """A version's points, in the order in which the series first measured them."""
        return [(version, point_id) for point_id in sorted(version.standing, key=self._points.__getitem__)]

    def across_commits(self, point_id: str) -> list[tuple[Version, str]]:
        """The versions that measured a point, newest first."""
        if point_id not in self._points:
            raise NotFound(f"this benchmark has no point {point_id!r:.80}")
        return [(version, point_id) for version in reversed(self.versions) if point_id in version.standing]

    def commits(self, versions: Sequence[Version]) -> list[Commit]:
        newest = [each.newest for each in versions]
        found = self._benchmarks.commits(newest)
        return [found[each.seq] for each in newest]

    def results(self, places: Sequence[tuple[Version, str]]) -> list[Result]:
        pairs = [(version.standing[point_id], self._base(version, point_id)) for version, point_id in places]
        loaded = self._benchmarks.load(each for pair in pairs for each in pair if each)
        results = []
        for (version, point_id), (own, base) in zip(places, pairs, strict=True):
            (after, run), before = loaded[own.seq], loaded[base.seq][0] if base else None
            changed = changes(before, after, judged=len(version.standing)) if before else []
            results.append(Result(version, point_id, after, run, before.commit if before else None, changed))
        return results

    def _base(self, version: Version, point_id: str) -> Heading | None:
        """The last quiet result of committed code before this version."""
        earlier = (self.versions[at] for at in reversed(range(self._places[version.id])))
        committed = (each.standing.get(point_id) for each in earlier if each.sha and not each.dirty)
        return next((each for each in committed if each and not each.noisy), None)


def _axis_key(name: str) -> str:
    return f"{name} (axis)" if name == "candidate" or name in FIELDS else name
