"""What did tuning buy?"""

import heapq
from collections import Counter
from collections.abc import Sequence

from fusetune.select import METRICS, Summary, geometric_mean, pivot, summarize
from fusetune.store import Catalog, Store, StudyRow
from fusetune.store.flags import Flagged, flagged
from fusetune_dashboards import units
from fusetune_dashboards.figures import ratios
from fusetune_server.pages import labels
from fusetune_server.pages.query import AXIS, Context, Query

MAX_BARS = 20
MAX_RUNNING = 16
BEST = 6


def summaries(catalog: Catalog) -> list[Summary]:
    return catalog.remember("summaries", lambda: summarize(catalog.rows))


def gather(store: Store, query: Query) -> Context:
    now = {"running": store.runs(running=True, limit=MAX_RUNNING).items, "latest": store.releases.latest()}
    catalog, flags = store.catalog(), flagged(store)
    totals = catalog.remember(("overview", query.root, flags), lambda: of(catalog, flags, query))
    benchmarks = set() if catalog.rows else {each.benchmark for each in store.benchmarks.series()}
    return now | {"overview": totals, "benchmarks": len(benchmarks)}


def of(catalog: Catalog, flags: Flagged, query: Query) -> Context:
    everything = summaries(catalog)
    current = [each for each in everything if not each.stale]
    rows = [row for row in catalog.rows if not row.stale]
    quiet = [row for row in rows if not row.noise] if any(each.noisy for each in current) else rows
    covered = {(row.device_id, row.study.problem.key) for row in rows if row.decision} if current != everything else ()
    lost = Counter(
        (row.study.problem.kernel, row.device_id, row.environment_id)
        for row in catalog.rows
        if row.stale and row.decision and (row.device_id, row.study.problem.key) not in covered
    )

    def link(each: Summary, **more: str) -> str:
        return query.link("/winners", kernel=each.kernel, device=each.device_id, **more)

    bars = [
        ratios.Bars(each.kernel, str(each.device), (each.over_default, each.over_torch), link(each))
        for each in current
        if each.decided > each.noisy
    ]
    if len(bars) == 1 and len(cells := pivot(quiet, ("pass", "dtype"))) > 1:  # room to say where the gain is
        (only,) = (each for each in current if each.decided > each.noisy)
        for cell in cells:
            pass_, dtype = cell.values
            gains = cell.figures["over_default"], cell.figures["over_torch"]
            narrowed = link(only, **{f"{AXIS}pass": pass_, f"{AXIS}dtype": dtype})
            bars.append(ratios.Bars(f"{pass_} {dtype}", units.count(cell.count, "problem"), gains, narrowed))
    return {
        "summaries": everything,
        "current": current,
        "flags": labels.flagged(flags, rows, query.study),
        "link": link,
        "not_retuned": lost,
        "totals": {name: geometric_mean(map(METRICS[name], quiet)) for name in ("over_default", "over_torch")},
        "gains": ratios.bars(bars[:MAX_BARS], ("Over the default", "Over eager PyTorch"), "Speed-up (×)"),
        "best": [(row, labels.telling(row.study.problem, row.study.axes)) for row in _most_gained(quiet)],
        "study_link": query.study,
    }


def _most_gained(rows: Sequence[StudyRow]) -> list[StudyRow]:
    gain = METRICS["over_default"]
    return [row for row in heapq.nlargest(BEST, rows, key=lambda row: gain(row) or 0) if (gain(row) or 0) > 1]
