"""The winner of each problem of one kernel."""

from collections.abc import Sequence
from urllib.parse import urlencode

from fusetune.select import sort_rows
from fusetune.store import Catalog, Facets, Filter, StudyRow
from fusetune_server.pages.query import SCOPE, Context, Query, same

STATES = {
    "current": "Current",
    "failing": "With failed trials",
    "undecided": "With no winner",
    "pinned": "Pinned",
    "noisy": "Noisy",
    "stale": "Stale",
}
COLUMNS = {"time": "Time", "bytes_per_s": "Bandwidth", "over_default": "vs default", "over_torch": "vs PyTorch"}


def kernels(catalog: Catalog) -> list[str]:
    return catalog.remember("kernels", lambda: sorted({row.study.problem.kernel for row in catalog.rows}))


def gather(catalog: Catalog, query: Query) -> Context:
    sort = query.one_of("sort", [sign + name for name in COLUMNS for sign in ("", "-")])
    state = query.one_of("state", STATES, "" if query["environment"] else "current")
    if not catalog.rows:
        return {"rows": None}
    query = query.changed({"kernel": query["kernel"] or kernels(catalog)[0]})
    facets = catalog.facets(Filter(query["kernel"]))
    where, by, descending = query.where(state), sort.lstrip("-") or "problem", sort.startswith("-")
    rows = catalog.remember(("winners", where, sort), lambda: sort_rows(catalog.find(where), by, descending=descending))
    shown, pages = query.paged(rows)

    choices = [
        query.choice("kernel", "Kernel", same(kernels(catalog)), resets="*"),
        query.choice("device", "Device", {"": "all", **facets.devices}),
    ]
    if len(facets.environments) > 1 or query["environment"]:
        choices.append(query.choice("environment", "Environment", {"": "all", **facets.environments}, scoped=True))
    choices.append(query.choice("state", "Show", {"": "Any" if query["environment"] else "Current"} | _others(query)))
    sorts = {
        label: {
            "link": query.link(sort=name if sort == f"-{name}" else f"-{name}", page=""),
            "order": {name: "ascending", f"-{name}": "descending"}.get(sort),
        }
        for name, label in COLUMNS.items()
    }
    return table(shown, facets, query) | {
        "pages": pages,
        "sort": sort,
        "trials_link": query.link("/api/v1/trials.csv", **{name: query[name] for name in SCOPE}, state=state)
        + "".join(f"&{urlencode({'axis': f'{name}={value}'})}" for name, (value,) in query.axes.items()),
        "sorts": sorts,
        "choices": choices + query.axis_choices(facets),
        "cleared": query.link(query.path, kernel=query["kernel"]),
    }


def _others(query: Query) -> dict[str, str]:
    return {name: label for name, label in STATES.items() if name != "current" or query["environment"]}


def table(rows: Sequence[StudyRow], facets: Facets, query: Query) -> Context:
    """An axis gets a column if the rows differ in it. The others are said once, above the table."""
    values = {name: {row.value(name) for row in rows} for name in facets.values}
    varied = [name for name, found in values.items() if len(found) > 1]
    devices = {row.study.device for row in rows}
    shared = [(name, value) for name, found in values.items() if len(found) == 1 for value in found - {None}]
    return {
        "rows": [(row, query.study(row.id)) for row in rows],
        "varied": varied,
        "shared": shared,
        "several_devices": len(devices) > 1,
        "sorts": {},
    }
