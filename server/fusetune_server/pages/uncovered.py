"""What jobs call that the live release does not cover."""

from fusetune.select.uncovered import Gap, uncovered
from fusetune.store import Catalog, Store
from fusetune_server.pages import labels
from fusetune_server.pages.query import Context, Query, same

_FILTERS = ("kernel", "device", "source")
_SOURCES = {"": "both", "default": "the default", "nearest": "a nearest shape"}


def gather(store: Store, query: Query) -> Context:
    filters = {name: query[name] for name in _FILTERS}
    found, catalog = uncovered(store, **filters), store.catalog()
    gaps, pages = query.paged(found.gaps)
    recordings, recording_pages = query.paged(found.recordings, "recording_page")
    return {
        "release": found.release,
        "totals": found.totals,
        "rows": [_row(gap, catalog, query) for gap in gaps],
        "pages": pages,
        "recordings": recordings,
        "recording_pages": recording_pages,
        "choices": [
            query.choice("kernel", "Kernel", {"": "all"} | same(found.kernels)),
            query.choice("device", "Device", {"": "all", **found.devices}),
            query.choice("source", "Calls that get", _SOURCES),
        ],
        "filtered": any(filters.values()),
        "download": query.link("/api/v1/uncovered.jsonl", **filters),
    }


def _row(gap: Gap, catalog: Catalog, query: Query) -> Context:
    """`tuned` leads to a winner that only waits to be published."""
    problem, device = gap.called.problem, gap.called.device
    studies = catalog.of_problem(problem)
    ready = (row for row in studies if row.decision and not row.stale and device in (None, row.study.device))
    axes = catalog.remember("axes by kernel", lambda: {row.kernel: row.study.axes for row in catalog.rows})
    return {
        "gap": gap,
        "pairs": labels.telling(problem, axes.get(problem.kernel, ())),
        "tuned": next((query.study(row.id) for row in ready), ""),
    }
