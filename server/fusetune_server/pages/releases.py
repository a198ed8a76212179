"""What ships? The draft against the latest release, and each release against the one that is live."""

from fusetune.select import Change, TableDiff, diff_tables, review
from fusetune.select.diff import KINDS
from fusetune.select.overruling import why_idle
from fusetune.store import Catalog, Release, Store
from fusetune_core.types import Problem
from fusetune_server.pages import labels
from fusetune_server.pages.query import PAGE_SIZE, Context, Query


def gather(store: Store, query: Query) -> Context:
    draft, catalog = review(store), store.catalog()
    history = query.pages(draft.base or 0, "release_page")
    rules, rule_pages = query.paged(store.rules.all(lifted=True), "rule_page")
    return {
        "latest": draft.latest,
        "entries": len(draft.table.entries),
        "reviewed": {"reviewed_against": draft.base, "sha256": draft.table.sha256},
        "diff": _shown(draft.diff, catalog, query),
        "refusal": _refusal(query, draft.latest, query["reviewed"]),
        "releases": store.releases.page(history["offset"], PAGE_SIZE).items,
        "release_pages": history,
        "rules": [(rule, rule.problem and _pairs(catalog, rule.problem), why_idle(catalog, rule)) for rule in rules],
        "rule_pages": rule_pages,
    }


def gather_one(store: Store, reference: str, query: Query) -> Context:
    """The latest release shows what it changed. An older one shows what rolling back to it would change."""
    release, latest = store.releases.get(reference), store.releases.get("latest")
    previous = store.releases.get(release.number - 1) if release.number > 1 else None
    return {
        "release": release,
        "latest": latest,
        "diff": between(store, previous if release == latest else latest, release, query),
        "refusal": _refusal(query, latest, release.sha256),
    }


def _refusal(query: Query, latest: Release | None, wanted: str) -> str:
    """Why the form that led here was refused. It had reviewed the table `wanted` against the release `raced`."""
    if not query["raced"]:
        return ""
    if latest and latest.sha256 == wanted:
        return "already live"
    return "overtaken" if latest and query["raced"] != str(latest.number) else "draft changed"


def between(store: Store, old: Release | None, new: Release, query: Query) -> Context:
    catalog, table = store.catalog(), store.releases.table
    diff = catalog.remember(("diff", old, new), lambda: diff_tables(table(old), table(new)))
    return _shown(diff, catalog, query)


def _shown(diff: TableDiff, catalog: Catalog, query: Query) -> Context:
    kind = query.one_of("kind", KINDS)
    changes, pages = query.paged([change for change in diff.changes if kind in ("", change.kind)])
    kinds = {"": "all"} | {name: f"{name} ({diff.counts[name]:,})" for name in KINDS if diff.counts[name]}
    return {
        "differs": bool(diff),
        "counts": diff.counts,
        "noisy": diff.noisy,
        "changes": [(each, _pairs(catalog, each.entry.problem), _link(catalog, each, query)) for each in changes],
        "pages": pages,
        "kinds": query.choice("kind", "Change", kinds),
        "bans": [
            (what, ban, _pairs(catalog, ban.problem) if ban.problem else None)
            for what, bans in (("added", diff.bans_added), ("removed", diff.bans_removed))
            for ban in bans
        ],
    }


def _pairs(catalog: Catalog, problem: Problem) -> labels.Pairs:
    rows = catalog.of_problem(problem)
    return labels.telling(problem, rows[0].study.axes if rows else ())


def _link(catalog: Catalog, change: Change, query: Query) -> str:
    entry = change.entry
    for row in catalog.of_problem(entry.problem):
        if (row.study.device, row.study.environment) == (entry.device, entry.environment):
            return query.study(row.id)
    return ""
