"""The history of benchmarks. A series is one benchmark on one device with one pass and one state of the cache."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query

from fusetune.store import Page
from fusetune.store.filters import matching
from fusetune_server.access import Db, Reader
from fusetune_server.api.common import Json, Named, Paged, Paging
from fusetune_server.timeline import Timeline, Version

router = APIRouter(prefix="/benchmarks", tags=["benchmarks"])

_COMMIT = "A sha or its start, with `-dirty` for uncommitted changes; `none` outside git. Empty is the last measured."


@router.get("")
def all_series(
    store: Db, _: Reader, paging: Paged, name: Annotated[str, Query(max_length=200)] = "", device: Named = ""
) -> Page[Json]:
    """Every series, by benchmark and device."""
    found = [each for each in store.benchmarks.series() if name in ("", each.benchmark)]
    devices = matching(device, {each.device_id: each.device for each in found})
    return paging.of([each for each in found if not device or each.device_id in devices])


@router.get("/{series}")
def one_series(series: str, store: Db, _: Reader) -> Json:
    """One series."""
    return store.benchmarks.get(series).to_json()


@router.get("/{series}/commits")
def commits(series: str, store: Db, _: Reader, paging: Paged) -> Page[Json]:
    """The commits that were measured, newest first by commit time."""
    timeline = Timeline(store, store.benchmarks.get(series))
    page = Page.of(timeline.versions[::-1], paging.offset, paging.limit)
    items = [
        {"id": version.id, **commit.to_json(), "points": len(version.standing), "measured": version.newest.created}
        for version, commit in zip(page.items, timeline.commits(page.items), strict=True)
    ]
    return Page(items, page.total, page.offset, page.limit)


@router.get("/{series}/points")
def across_sizes(
    series: str,
    store: Db,
    _: Reader,
    paging: Paged,
    commit: Annotated[str, Query(max_length=200, description=_COMMIT)] = "",
) -> Page[Json]:
    """Each point at one commit: a row for each candidate, and its change since the last clean, quiet commit."""
    timeline = Timeline(store, store.benchmarks.get(series))
    return _results(timeline, timeline.across_sizes(timeline.version(commit)), paging)


@router.get("/{series}/points/{point}")
def across_commits(series: str, point: str, store: Db, _: Reader, paging: Paged) -> Page[Json]:
    """One point at each commit, newest first by commit time."""
    timeline = Timeline(store, store.benchmarks.get(series))
    return _results(timeline, timeline.across_commits(point), paging)


@router.get("/{series}/comparisons")
def comparisons(series: str, store: Db, _: Reader, paging: Paged) -> Page[Json]:
    """Every measurement with its raw samples, in seconds, in the order in which they were stored."""
    return paging.of(store.benchmarks.page(store.benchmarks.get(series), offset=paging.offset, limit=paging.limit))


def _results(timeline: Timeline, places: Sequence[tuple[Version, str]], paging: Paging) -> Page[Json]:
    page = Page.of(places, paging.offset, paging.limit)
    return paging.of(Page(timeline.results(page.items), page.total, page.offset, page.limit))
