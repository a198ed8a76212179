"""How do a benchmark's candidates compare across sizes, and how did they change across commits?"""

from collections.abc import Sequence

from fusetune.store import Store
from fusetune.store.benchmarks import Series
from fusetune_core.records import Commit
from fusetune_core.types import spell
from fusetune_dashboards import units
from fusetune_dashboards.benchmarks import remarks, table
from fusetune_dashboards.figures.benchmarks import across_sizes
from fusetune_dashboards.figures.commits import Measured, across_commits
from fusetune_server.pages.query import MAX_CHOICES, Choice, Context, Query
from fusetune_server.timeline import Result, Timeline, Version

MAX_REMARKS = 20


def gather_list(store: Store, query: Query) -> Context:
    shown, pages = query.paged(store.benchmarks.series())
    return {"series": [(each, query.link("/benchmarks", series=each.id)) for each in shown], "pages": pages}


def gather(store: Store, query: Query) -> Context:
    series = store.benchmarks.get(query["series"])
    timeline = Timeline(store, series)
    version = timeline.version(query["commit"])
    places, pages = query.paged(timeline.across_sizes(version))
    results = timeline.results(places)
    return {
        "series": series,
        "choices": [_series_menu(store, query, series), _commit_menu(timeline, query, version)],
        "commit": timeline.commits([version])[0],
        "sizes": _sizes(results, query) | {"pages": pages},
        "history": _history(timeline, results, query, version),
    }


def _series_menu(store: Store, query: Query, series: Series) -> Choice:
    others = [each for each in store.benchmarks.series() if each.benchmark == series.benchmark][:MAX_CHOICES]
    options = {
        each.id: f"{each.device}: " + ", ".join(f"{name} {spell(value)}" for name, value in each.options.items())
        for each in (*others, series)
    }
    return query.choice("series", "Device, pass and cache", options, resets="*")


def _commit_menu(timeline: Timeline, query: Query, chosen: Version) -> Choice:
    versions = [*timeline.versions[::-1][:MAX_CHOICES], chosen]
    options = {"": "The last one measured"}
    for version, commit in zip(versions, timeline.commits(versions), strict=True):
        options[version.id] = f"{_name(commit)}, {units.moment(commit.time)}" if commit.sha else _name(commit)
    return query.choice("commit", "Commit", options, chosen.id if query["commit"] else "", scoped=True)


def _sizes(results: Sequence[Result], query: Query) -> Context:
    groups = [result.rows() for result in results]
    rows = [row for group in groups for row in group]
    axes = list(dict.fromkeys(name for result in results for name in result.axes))
    columns, cells = table(rows, [])
    lines = iter(cells)
    points = [
        (result, query.link(point=result.point_id, older=""), [(row, next(lines)) for row in group])
        for result, group in zip(results, groups, strict=True)
    ]
    notes = remarks(rows, axes)
    return {
        "figure": across_sizes(rows, axes),
        "columns": columns,
        "points": points,
        "remarks": notes[:MAX_REMARKS],
        "more_remarks": len(notes[MAX_REMARKS:]),
    }


def _history(timeline: Timeline, on_page: Sequence[Result], query: Query, chosen: Version) -> Context:
    """By default it follows the first point that regressed at the chosen commit, or else the first of all."""
    regressed = [each for each in on_page if any(change.verdict == "regressed" for change in each.changes)]
    point_id = query["point"] or (regressed or on_page)[0].point_id
    places, pages = query.paged(timeline.across_commits(point_id), "older")
    results = timeline.results(places)
    measured = [_measured(each, query.link(commit=each.version.id, point=point_id, page="")) for each in results]
    options = {
        each.point_id: " ".join(f"{name}={spell(value)}" for name, value in each.comparison.point.items()) or "the only"
        for each in (*on_page, results[0])
    }
    return {
        "menu": query.choice("point", "Point", options, point_id, scoped=True),
        "figure": across_commits(measured[::-1]),
        "results": [(each, shown, each.version is chosen) for each, shown in zip(results, measured, strict=True)],
        "pages": pages,
    }


def _measured(result: Result, link: str) -> Measured:
    commit, steps = result.comparison.commit, {}
    for change in result.changes:
        if result.base and change.verdict in ("regressed", "improved"):
            amount = f"time {units.ratio(change.slowdown.value)}, " if change.slowdown else ""
            steps[change.candidate] = change.verdict, f"{amount}{change.basis}, since {_name(result.base)}"
    return Measured(commit.sha[:7] or "no commit", _name(commit), result.version.dirty, result.rows(), steps, link)


def _name(commit: Commit) -> str:
    if not commit.sha:
        return "outside git"
    return commit.sha[:7] + f" on {commit.branch:.60}" * bool(commit.branch) + " (dirty)" * commit.dirty
