"""Reads runs with all that is known of them, and stores what `runs` has no column for."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, delete, func, insert, select

from fusetune.store import codec, queries
from fusetune.store.database import is_current, rows_in
from fusetune.store.errors import NotFound
from fusetune.store.filters import matching
from fusetune.store.schema import retractions, run_details, runs, storable
from fusetune.store.types import (
    RUN_STATES,
    SILENT_SECONDS,
    Batch,
    Page,
    Progress,
    Retraction,
    RunRow,
    run_state,
    short_id,
)
from fusetune_core.errors import InputError
from fusetune_core.types import canonical

_LEAST_PREFIX = 4


def described(connection: Connection, rows: Iterable[Any]) -> list[RunRow]:
    """Rows of `runs`, with their users, labels, endings and retractions."""
    found = [codec.run_row(row) for row in rows]
    if not is_current(connection):
        return found
    ids = [each.run.id for each in found]
    details = {row.run_id: row for row in rows_in(connection, select(run_details), run_details.c.run_id, ids)}
    misdated, history = queries.misdated_among(connection, ids), defaultdict(list)
    in_order = select(retractions).order_by(retractions.c.created, retractions.c.id)
    for row in rows_in(connection, in_order, retractions.c.run_id, ids):
        history[row.run_id].append(Retraction(**row._asdict()))

    def whole(row: RunRow) -> RunRow:
        if own := details.get(row.run.id):
            run = replace(row.run, user=own.started_by, labels=json.loads(own.labels))
            row = replace(row, run=run, ending=own.ending)
        return replace(row, misdated=row.run.id in misdated, retractions=tuple(history[row.run.id]))

    return list(map(whole, found))


def with_ids(connection: Connection, ids: Iterable[str]) -> list[RunRow]:
    return described(connection, rows_in(connection, select(runs), runs.c.id, ids))


def find(connection: Connection, reference: str) -> RunRow:
    """The run with this id, or the only one whose id starts so."""
    found = with_ids(connection, [reference])
    if not found and len(reference) >= _LEAST_PREFIX:
        query = select(runs).where(func.substr(runs.c.id, 1, len(reference)) == storable(reference)).limit(2)
        found = described(connection, connection.execute(query))
    if len(found) > 1:
        raise InputError(f"the ids of several runs start with {reference!r:.80}: give more of it")
    if not found:
        raise NotFound(f"there is no run {reference!r:.80}")
    return found[0]


def page(connection: Connection, device: str, running: bool, offset: int, limit: int) -> Page[RunRow]:
    recent = runs.c.active.between(time.time() - SILENT_SECONDS, time.time() + SILENT_SECONDS)
    where = [runs.c.finished.is_(False), recent] if running else []
    if device:
        known = {short_id(key): codec.device_of(key) for key in connection.scalars(select(runs.c.device).distinct())}
        where.append(runs.c.device.in_([known[id_].key for id_ in matching(device, known)]))
    query = select(runs).where(*where).order_by(runs.c.started.desc(), runs.c.id).offset(offset).limit(limit)
    total = connection.scalar(select(func.count()).select_from(runs).where(*where))
    return Page(described(connection, connection.execute(query)), total or 0, offset, limit)


def states(connection: Connection) -> dict[str, int]:
    endings: Sequence[Any] = ()
    if is_current(connection):
        endings = connection.execute(select(run_details.c.run_id, run_details.c.ending)).all()
    ending = defaultdict(str, endings)
    found = connection.execute(select(runs.c.id, runs.c.active, *(runs.c[name] for name in Progress._fields)))
    counts = Counter(run_state(Progress(*progress), ending[id_], active) for id_, active, *progress in found)
    return {state: counts[state] for state in RUN_STATES}


def add_details(connection: Connection, batch: Batch) -> None:
    """A run that came by way of an older fusetune lacks them, and gains them when it comes again."""
    given = {run.id: (run.user, canonical(dict(run.labels)), "") for run in batch.runs if run.user or run.labels}
    for id_, ending in batch.endings.items():
        given[id_] = (*given.get(id_, ("", "{}"))[:2], ending)
    stored = {id_: tuple(rest) for id_, *rest in rows_in(connection, select(run_details), run_details.c.run_id, given)}
    for id_, (user, labels, ending) in given.items():
        old_user, old_labels, old_ending = before = stored.get(id_, ("", "{}", ""))
        merged = old_user or user, labels if old_labels == "{}" else old_labels, old_ending or ending
        if merged != before:
            connection.execute(delete(run_details).where(run_details.c.run_id == id_))
            connection.execute(insert(run_details).values((id_, *merged)))
