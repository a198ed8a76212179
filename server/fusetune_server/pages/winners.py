"""The winner of each problem of one kernel."""

from collections.abc import Iterable, Sequence
from urllib.parse import urlencode

from fusetune.select import sort_rows
from fusetune.store import Catalog, Filter, Store, StudyRow
from fusetune.store.flags import flagged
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
_OWN = frozenset(("pass", "dtype"))  # have defaults, but are not among a problem's options


def kernels(catalog: Catalog) -> list[str]:
    return catalog.remember("kernels", lambda: sorted({row.study.problem.kernel for row in catalog.rows}))


def gather(store: Store, query: Query) -> Context:
    catalog = store.catalog()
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
    return {
        "rows": lines(store, shown, query),
        "columns": catalog.remember(("columns", where), lambda: columns(catalog.find(where), facets.values)),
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


def lines(store: Store, rows: Sequence[StudyRow], query: Query) -> list[tuple[StudyRow, str, dict[str, str]]]:
    flags = flagged(store)
    return [(row, query.study(row.id), flags.of(row)) for row in rows]


def columns(rows: Sequence[StudyRow], axes: Iterable[str]) -> Context:
    """An axis gets a column if the rows differ in it. The others are said once, above the table.

    `rows` are all that match, so that every page of them has the same columns.
    """
    if not rows:
        return {}
    by_options = {row.study.problem.options: row for row in rows}.values()  # far fewer, and enough for an option
    first, varied, shared = rows[0], [], []
    for name in axes:
        value = first.value(name)
        if any(row.value(name) != value for row in (by_options if name in first.defaults.keys() - _OWN else rows)):
            varied.append(name)
        elif value is not None:
            shared.append((name, value))
    places = {(row.device_id, row.environment_id) for row in rows}
    devices = len({device for device, _ in places})
    return {"varied": varied, "shared": shared, "devices": devices > 1, "environments": len(places) > devices}
