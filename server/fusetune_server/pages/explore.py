"""Where is it slow? One kernel on one device in one environment, since timings from several are never pooled."""

from collections.abc import Sequence

from fusetune.select import Summary, layout_costs
from fusetune.store import Catalog, Filter, Store, StudyRow
from fusetune.store.filters import matching
from fusetune.store.flags import flagged
from fusetune_core.types import spell
from fusetune_dashboards import units
from fusetune_dashboards.figures import landscape, ratios
from fusetune_server.pages import heat, labels, overview, scaling
from fusetune_server.pages.query import AXIS, Context, Query, same, spread

MAX_DOTS = 600
MAX_LAYOUTS = 24


def gather(store: Store, query: Query) -> Context:
    catalog = store.catalog()
    if not (summaries := overview.summaries(catalog)):
        return {"choices": None}
    kernel = query["kernel"] or max(summaries, key=lambda each: (not each.stale, each.decided)).kernel
    of_kernel = [each for each in summaries if each.kernel == kernel]
    devices = {each.device_id: each.device for each in of_kernel}
    ids = matching(query["device"], devices)
    device = next((each.device_id for each in _best_first(of_kernel) if each.device_id in ids), query["device"])
    on_device = [each for each in of_kernel if each.device_id == device]
    environments = {each.environment_id: each.environment for each in on_device}
    ids = matching(query["environment"], environments)
    chosen = next((each for each in _best_first(on_device) if each.environment_id in ids), None)

    query = query.changed({"kernel": kernel, "device": device})
    choices = [
        query.choice("kernel", "Kernel", same(each.kernel for each in summaries), resets="*"),
        query.choice("device", "Device", devices, resets="environment"),
    ]
    if len(environments) > 1 or query["environment"]:
        choices.append(query.choice("environment", "Environment", {"": "current", **environments}, scoped=True))
    whole = Filter(kernel, device, chosen.environment_id) if chosen else query.where()
    return {
        "choices": choices + query.axis_choices(catalog.facets(whole)),
        "stale": chosen.stale if chosen else "",
        "views": views(store, catalog, chosen, query) if chosen else None,
        "cleared": query.link(query.path, kernel=kernel if of_kernel else ""),
    }


def _best_first(summaries: Sequence[Summary]) -> list[Summary]:
    return sorted(summaries, key=lambda each: (bool(each.stale), -each.decided))


def views(store: Store, catalog: Catalog, of: Summary, query: Query) -> Context | None:
    where = Filter(of.kernel, of.device_id, of.environment_id, query.axes)
    (peak_bytes, peak_flops), flags = store.peaks(of.device), flagged(store)

    def compute() -> Context | None:
        if not (rows := [row for row in catalog.find(where) if row.decision]):
            return None
        values = catalog.facets(where).values
        dots = [_dot(row, query) for row in spread(rows, MAX_DOTS)]
        return {
            "problems": len(rows),
            "noisy": sum(bool(row.noise) for row in rows),
            "flags": labels.flagged(flags, catalog.find(where), query.study),
            "heat": heat.gather(rows, values, query),
            "scaling": scaling.gather(rows, values, query),
            "roofline": landscape.roofline(dots, peak_bytes, peak_flops),
            "dots": len(dots),
            "has_peak": peak_bytes is not None,
            "layouts": _layouts(rows, query),
            "layout_axes": [axis.name for axis in rows[0].study.axes if axis.role == "layout"],
        }

    return catalog.remember(("views", where, query.key, flags, peak_bytes, *peak_flops.items()), compute)


def _dot(row: StudyRow, query: Query) -> landscape.Dot:
    assert row.decision is not None
    study, link = row.study, query.study(row.id)
    work = study.problem.dtype, study.bytes, study.flops
    return landscape.Dot(labels.lines(study), *work, row.decision.time.value, link, bool(row.noise))


def _layouts(rows: Sequence[StudyRow], query: Query) -> Context | None:
    costs = layout_costs(rows)[:MAX_LAYOUTS]
    bars = [
        ratios.Bars(
            f"{each.axis} {spell(each.value)}",
            f"{each.pass_}, {units.count(each.problems, 'problem')}",
            (each.cost, each.worst),
            query.link("/winners", **query.scope | {AXIS + each.axis: each.value, f"{AXIS}pass": each.pass_}),
        )
        for each in costs
    ]
    series = ("Geometric mean", "Worst") if any(each.problems > 1 for each in costs) else ("Cost",)
    return ratios.bars(bars, series, "Time over the best layout's (×)")
