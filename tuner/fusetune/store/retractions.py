"""Retracting a run. Its results stay stored and every read leaves them out, so undoing it loses nothing."""

import time
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, insert, select, update

from fusetune.store import ceilings, queries, runs
from fusetune.store.database import Database, insert_missing, is_current
from fusetune.store.decisions import redecide
from fusetune.store.rules import MAX_NAME, MAX_REASON
from fusetune.store.schema import comparisons, deliveries, retractions, trials
from fusetune.store.summaries import studies_of_runs, summarise
from fusetune.store.types import Retraction, RunRow, check_text
from fusetune_core.records import new_id


class Effect(NamedTuple):
    """The run as it now stands, how many studies were decided again, and how many of those changed their winner."""

    run: RunRow
    studies: int = 0
    winners: int = 0

    def to_json(self) -> dict[str, Any]:
        return {**self.run.to_json(), "decided_again": self.studies, "winners_changed": self.winners}


class Retractions:
    """A run is named by its id, or by the start of it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Retraction]:
        """Those that were undone too."""
        with self._database.read() as connection:
            found = connection.execute(select(retractions).order_by(retractions.c.id)) if is_current(connection) else ()
            return [Retraction(**row._asdict()) for row in found]

    def retract(self, run: str, *, who: str, reason: str) -> Effect:
        """Retracting a run again changes nothing."""
        who, reason = check_text("the person's name", who, MAX_NAME), check_text("the reason", reason, MAX_REASON)
        with self._database.write() as connection:
            if (row := runs.find(connection, run)).retraction:
                return Effect(row)
            retraction = Retraction(row.run.id, reason, who, time.time(), new_id())
            connection.execute(insert(retractions).values(asdict(retraction)))
            counts = _apply(connection, [row.run.id])
            return Effect(runs.find(connection, row.run.id), *counts)

    def undo(self, run: str, *, who: str) -> Effect:
        """For a run that is not retracted, it changes nothing."""
        who, c = check_text("the person's name", who, MAX_NAME), retractions.c
        with self._database.write() as connection:
            if not (row := runs.find(connection, run)).retraction:
                return Effect(row)
            in_force = update(retractions).where(c.run_id == row.run.id, c.undone.is_(None))
            connection.execute(in_force.values(undone=time.time(), undone_by=who))
            counts = _apply(connection, [row.run.id])
            _send_again(connection, [row.run.id])
            return Effect(runs.find(connection, row.run.id), *counts)

    def merge(self, others: Sequence[Retraction]) -> None:
        """Takes another database's retractions. One that was undone in either database is undone."""
        c = retractions.c
        with self._database.write() as connection:
            before = queries.retracted(connection)
            insert_missing(connection, retractions, list(map(asdict, others)))
            for each in others:
                if each.undone is not None:
                    in_force = update(retractions).where(c.id == each.id, c.undone.is_(None))
                    connection.execute(in_force.values(undone=each.undone, undone_by=each.undone_by))
            if (after := queries.retracted(connection)) != before:
                _apply(connection, before ^ after)
                _send_again(connection, before - after)


def _apply(connection: Connection, run_ids: Collection[str]) -> tuple[int, int]:
    revision, own = queries.take_numbers(connection, 1)[0], studies_of_runs(connection, run_ids)
    summarise(connection, own, revision)
    affected = own | ceilings.revise(connection, {row.run.device.key for row in runs.with_ids(connection, run_ids)})
    return len(affected), len(redecide(connection, affected, queries.active_rules(connection), revision))


def _send_again(connection: Connection, run_ids: Collection[str]) -> None:
    """A push passes over retracted runs, so each server's mark goes back to before these."""
    if run_ids and connection.scalar(select(func.count()).select_from(deliveries)):
        for table in (trials, comparisons):
            if first := connection.scalar(select(func.min(table.c.seq)).where(table.c.run_id.in_(sorted(run_ids)))):
                connection.execute(update(deliveries).where(deliveries.c.seq >= first).values(seq=first - 1))
