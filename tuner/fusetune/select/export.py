"""From decisions to the table that jobs load."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from fusetune.stats.verdict import Decision, Substitute
from fusetune_core.errors import InputError
from fusetune_core.records import Study
from fusetune_core.table import Entry, Table
from fusetune_core.types import Problem

if TYPE_CHECKING:
    from fusetune.store import Catalog, Filter, Store, StudyRow

# A new result leaves the other rows as they were, so a server's next draft reuses their entries.
_winners: WeakKeyDictionary[StudyRow, Entry] = WeakKeyDictionary()


def decide(store: Store, study: Study) -> Decision | None:
    """Returns a study's best config with pins and bans applied, or None until a round has a config that may win."""
    return store.decision(study)


def build_table(store: Store, where: Filter | None = None) -> Table:
    """The winners in each kernel and device's newest environment, or in the one that `where` names, and the bans."""
    catalog = store.catalog()
    return catalog.remember(("table", where), lambda: _build(catalog, where), keep=where is None)


def exported_rows(catalog: Catalog, where: Filter | None = None) -> list[StudyRow]:
    """The decided studies that an export is made from."""
    if where is None or not where.environment:
        return [row for row in catalog.find(where) if row.decision and not row.stale]
    rows = [row for row in catalog.find(replace(where, state="")) if row.decision]
    taken: dict[tuple[str, str], str] = {}
    for row in rows:
        other = taken.setdefault((row.study.problem.kernel, row.device_id), row.environment_id)
        if other != row.environment_id:
            raise InputError(
                f"{where.environment!r:.100} matches both {other} and {row.environment_id} for "
                f"{row.study.problem.kernel} on {row.study.device}: give one of those ids"
            )
    return rows


def _build(catalog: Catalog, where: Filter | None) -> Table:
    groups: dict[tuple[str, ...], list[StudyRow]] = defaultdict(list)
    for row in exported_rows(catalog, where):
        problem = row.study.problem
        groups[row.device_id, row.kernel, problem.pass_, problem.dtype].append(row)
    kernel = where.kernel if where else ""
    bans = [rule.ban for rule in catalog.rules if rule.kind == "ban" and kernel in ("", rule.kernel)]
    return Table((entry for group in groups.values() for entry in build_entries(group)), bans)


def build_entries(group: list[StudyRow], near: Problem | None = None) -> Iterator[Entry]:
    """Returns the entries. A winner used only once is replaced by a tie already in use, so jobs compile less.

    `group` is one device's studies of one kernel, pass and dtype. `near` keeps only the problems in its lookup range.
    A noisy winner stays out of this, so that it changes no other entry.
    """
    by_winner: dict[str, list[tuple[StudyRow, Decision]]] = defaultdict(list)
    used, options = set(), set(near.options if near else ())

    def wanted(row: StudyRow) -> bool:
        return near is None or options.issuperset(row.study.problem.options)

    for row in group:
        if (decision := row.decision) and decision.noise:
            if wanted(row):
                yield _entry(row, decision, None)
        elif decision:
            by_winner[decision.winner.key].append((row, decision))
            if not decision.substitutes:
                used.add(decision.winner.key)
    for winner in sorted(by_winner, key=lambda key: (-len(by_winner[key]), key)):
        for row, decision in by_winner[winner]:
            substitute = None if winner in used else _fastest(s for s in decision.substitutes if s.config.key in used)
            if substitute is None:
                used.add(winner)
            if wanted(row):
                yield _entry(row, decision, substitute)


def _entry(row: StudyRow, decision: Decision, substitute: Substitute | None) -> Entry:
    if substitute is None and (entry := _winners.get(row)):
        return entry
    study, gain = row.study, decision.over_default
    choice = substitute or Substitute(
        decision.winner, decision.time.value, gain.value if gain else None, decision.repeatable
    )
    time_us = speedup = None
    if not decision.noise:  # a table cannot flag a figure, and `tune check` would take the time for a baseline
        time_us, speedup = float(f"{choice.time * 1e6:.5g}"), choice.speedup and float(f"{choice.speedup:.4g}")
    place = study.problem, study.device, study.environment
    entry = Entry(*place, choice.config, choice.repeatable, time_us, speedup, decision.pinned)
    if substitute is None:
        _winners[row] = entry
    return entry


def _fastest(choices: Iterable[Substitute]) -> Substitute | None:
    return min(choices, key=lambda choice: choice.time, default=None)
