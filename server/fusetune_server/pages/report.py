"""The dashboard's findings as one file that needs no server."""

import time
from collections.abc import Sequence
from importlib.metadata import version

from fusetune.select import sort_rows
from fusetune.store import Catalog, Filter, Store, StudyRow
from fusetune.store.flags import flagged
from fusetune_core.errors import InputError, unknown
from fusetune_dashboards.render import render
from fusetune_server.pages import explore, overview, study, winners
from fusetune_server.pages.query import Query

MAX_WINNERS = 500  # rows for each kernel and device
MAX_DETAILS = 60  # problems whose trials are shown


def build(store: Store, *, kernel: str = "", device: str = "") -> str:
    """Current results only. Where there are too many, the problems that gained most from tuning are kept."""
    whole = store.catalog()
    catalog = Catalog(whole.find(Filter(kernel, device)), whole.rules)
    if whole.rows and not catalog.rows:
        facets = whole.facets()
        if kernel and kernel not in facets.kernels:
            raise unknown("kernel", kernel, facets.kernels)
        names = ", ".join(map(str, whole.facets(Filter(kernel)).devices.values()))
        raise InputError(f"no results are from a device like {device!r:.100}. There are some from: {names}")
    detailed = _most_gained(catalog.find(Filter(state="current")), MAX_DETAILS)
    query = Query(anchors=frozenset(row.id for row in detailed))
    parts = []
    for summary in overview.summaries(catalog):
        if not summary.stale:
            where = Filter(summary.kernel, summary.device_id, summary.environment_id)
            rows = catalog.find(where)
            table = {
                "rows": winners.lines(store, _most_gained(rows, MAX_WINNERS), query),
                "columns": winners.columns(rows, catalog.facets(where).values),
            }
            parts.append({"summary": summary, "views": explore.views(store, catalog, summary, query), **table})
    studies = [study.gather(store, row, query) for row in detailed]
    context = {"parts": parts, "studies": studies, "written": time.time(), "visitor": None}
    context["version"] = version("fusetune")
    return render("standalone", context | {"overview": overview.of(catalog, flagged(store), query)})


def _most_gained(rows: Sequence[StudyRow], limit: int) -> list[StudyRow]:
    kept = {row.id for row in sort_rows(rows, "over_default", descending=True)[:limit]}
    return [row for row in rows if row.id in kept]
