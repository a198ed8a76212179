"""What changed? Two devices, two environments or two releases."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fusetune.select import MARGIN, Pair, compare, geometric_mean
from fusetune.store import MAX_PAGE, Catalog, Filter, Store
from fusetune_dashboards.figures import ratios
from fusetune_server.pages import labels, overview, releases
from fusetune_server.pages.query import Choice, Context, Query, same, spread

MAX_DOTS = 600
KINDS = {"devices": "Devices", "environments": "Environments", "releases": "Releases"}
ORDERS = {"": "Largest difference", "slower": "Slowest on B", "faster": "Fastest on B"}


def gather(store: Store, query: Query) -> Context:
    """Without a choice, the first kind of which there are two."""
    catalog = store.catalog()
    summaries = overview.summaries(catalog)
    devices = {each.device_id: each.device for each in summaries}
    doubled = [place for place, n in Counter((each.kernel, each.device_id) for each in summaries).items() if n > 1]
    usual = "environments" if doubled else "releases" if store.releases.latest() else "devices"
    by = query.one_of("by", KINDS, "devices" if len(devices) > 1 else usual)
    choices = [query.choice("by", "Compare", KINDS, by, resets="*")]
    kernels = same(each.kernel for each in summaries)

    if by == "releases":
        found = {str(each.number): each for each in store.releases.page(limit=MAX_PAGE).items}
        names = {number: f"Release {number} {each.name or ''}".strip() for number, each in found.items()}
        sides = _sides(query, names, newest_first=True)
        diff = releases.between(store, found[sides[0].value], found[sides[1].value], query) if sides else None
        return {"by": by, "choices": choices, "sides": sides, "diff": diff}

    if by == "devices":
        choices.append(query.choice("kernel", "Kernel", {"": "all", **kernels}, scoped=True))
        sides = _sides(query, devices, newest_first=False)
        filters = [Filter(query["kernel"], side.value, state="current") for side in sides]
    else:
        places = doubled + [(each.kernel, each.device_id) for each in summaries]
        wanted = (place for place in places if query["kernel"] in ("", place[0]) and query["device"] in ("", place[1]))
        kernel, device = next(wanted, (query["kernel"], query["device"]))
        choices += [
            query.choice("kernel", "Kernel", kernels, kernel, resets="*"),
            query.choice("device", "Device", devices, device, resets="*"),
        ]
        own = [each for each in summaries if (each.kernel, each.device_id) == (kernel, device)]
        names = {each.environment_id: f"{each.environment} ({'stale' if each.stale else 'current'})" for each in own}
        sides = _sides(query, names, newest_first=True)
        filters = [Filter(kernel, device, side.value) for side in sides]
    results = catalog.remember(("compare", query.key), lambda: _results(catalog, filters, query)) if sides else {}
    return {"by": by, "choices": choices, "sides": sides} | results


def _sides(query: Query, options: Mapping[str, object], *, newest_first: bool) -> list[Choice]:
    """Menus for A and B, or none if there are not two things to compare. B is the newer."""
    if len(options) < 2:
        return []
    usual = list(options)[:2][:: -1 if newest_first else 1]
    return [
        query.choice(name, name.upper(), options, query.one_of(name, options, default), scoped=True)
        for name, default in zip("ab", usual, strict=True)
    ]


def _results(catalog: Catalog, filters: Sequence[Filter], query: Query) -> Context:
    a, b = ([row for row in catalog.find(where) if row.decision] for where in filters)
    pairs, order = compare(a, b), query.one_of("order", ORDERS)
    dots = [_dot(pair, query) for pair in spread(pairs, MAX_DOTS)]
    if order:
        pairs.sort(key=lambda pair: pair.speedup, reverse=order == "faster")
    else:
        pairs.sort(key=lambda pair: min(pair.speedup, 1 / pair.speedup))
    pairs.sort(key=lambda pair: pair.noisy)
    shown, pages = query.paged(pairs)
    return {
        "pairs": [(pair, labels.telling(pair.a.study.problem, pair.a.study.axes)) for pair in shown],
        "pages": pages,
        "speedup": geometric_mean(pair.speedup for pair in pairs if not pair.noisy),
        "noisy": sum(pair.noisy for pair in pairs),
        "other_config": sum(not pair.same_config for pair in pairs),
        "only": (len(a) - len(pairs), len(b) - len(pairs)),
        "figure": ratios.changes(dots, MARGIN),
        "dots": len(dots),
        "order": query.choice("order", "First", ORDERS),
    }


def _dot(pair: Pair, query: Query) -> ratios.Pair:
    assert pair.a.decision is not None and pair.b.decision is not None
    times = pair.a.decision.time.value, pair.b.decision.time.value
    return ratios.Pair(labels.lines(pair.a.study), *times, query.study(pair.b.id), pair.noisy)
