"""Reading a database out as batches, and remembering how far each server has been sent.

Comparisons go last, in batches of their own and with a mark of their own, so a server that is too old to take them
still gets everything else. A server is not sent what retracted runs stored.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from fusetune.store import codec, queries
from fusetune.store.comparisons import comparison_of
from fusetune.store.database import Database, is_current, rows_in
from fusetune.store.runs import with_ids
from fusetune.store.schema import WITHDRAWN, builds, comparisons, deliveries, rounds, runs, sightings, studies, trials
from fusetune.store.types import Batch, Findings, digest
from fusetune_core.records import Round, Trial

_MAX_WEIGHT = 2**20  # bytes of stored samples and text in one batch, which is several times that as JSON
_MAX_HEADS = 200  # runs, studies and builds that are sent for their own sake


class Cursor(NamedTuple):
    """The `seq` that has been reached among comparisons, and among all other records."""

    others: int = 0
    comparisons: int = 0


class OutgoingBatch(NamedTuple):
    """A batch that stands alone, and the place in the database that it reaches."""

    batch: Batch
    cursor: Cursor


class Outbox:
    """A destination is any text that names a server. Only its hash is stored."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def unsent(self, destination: str, limit: int = 1000) -> OutgoingBatch | None:
        """The next `limit` or so trials that `destination` lacks, with news of runs; None if it has everything."""
        with self._database.read() as connection:
            return self._next(connection, _cursor(connection, destination), limit, queries.retracted(connection))

    def unsent_trials(self, destination: str) -> int:
        with self._database.read() as connection:
            cursor, c = _cursor(connection, destination), comparisons.c
            counts = [
                select(func.count()).where(trials.c.seq > cursor.others, queries.live(connection, trials.c.run_id))
            ]
            if is_current(connection):
                counts.append(
                    select(func.sum(c.trials)).where(c.seq > cursor.comparisons, queries.live(connection, c.run_id))
                )
            return sum(int(connection.scalar(query) or 0) for query in counts)

    def mark_sent(self, destination: str, cursor: Cursor | int) -> None:
        """Call it once the server has stored a batch. A cursor of 0 makes everything unsent again."""
        with self._database.write() as connection:
            reached = Cursor(cursor, cursor) if isinstance(cursor, int) else cursor
            for mark, seq in zip(_marks(destination), reached, strict=True):
                connection.execute(delete(deliveries).where(deliveries.c.destination == mark))
                connection.execute(insert(deliveries).values(destination=mark, seq=seq))

    def batches(self, limit: int = 2000) -> Iterator[Batch]:
        """Every run, study, trial, round, build and comparison, retracted or not."""
        cursor = Cursor()
        while True:
            with self._database.read() as connection:
                outgoing = self._next(connection, cursor, limit, set())
            if outgoing is None:
                return
            batch, cursor = outgoing
            yield batch

    def _next(self, connection: Connection, cursor: Cursor, limit: int, omitted: set[str]) -> OutgoingBatch | None:
        if found := _after(connection, cursor.others, limit, omitted):
            return OutgoingBatch(found[0], cursor._replace(others=found[1]))
        if is_current(connection) and (found := _compared(connection, cursor.comparisons, limit, omitted)):
            return OutgoingBatch(found[0], cursor._replace(comparisons=found[1]))
        return None


def sent_to_all(connection: Connection) -> float:
    """The `seq` up to which every server that was ever sent trials has them."""
    of_trials = ~deliveries.c.destination.endswith(" comparisons")
    least = connection.scalar(select(func.min(deliveries.c.seq)).where(of_trials))
    return math.inf if least is None else least


def _marks(destination: str) -> tuple[str, str]:
    return digest(destination), f"{digest(destination)} comparisons"


def _cursor(connection: Connection, destination: str) -> Cursor:
    c = deliveries.c
    return Cursor(*(connection.scalar(select(c.seq).where(c.destination == mark)) or 0 for mark in _marks(destination)))


def _compared(connection: Connection, cursor: int, limit: int, omitted: set[str]) -> tuple[Batch, int] | None:
    """A comparison travels whole, so the first one goes whatever it weighs."""
    c, end, count, weight = comparisons.c, cursor, 0, 0
    sizes = select(c.seq, c.trials, func.length(c.body) + func.length(c.samples))
    for seq, held, size in connection.execute(sizes.where(c.seq > cursor).order_by(c.seq).limit(_MAX_HEADS)).all():
        count, weight = count + held, weight + size
        if end > cursor and (count > limit or weight > _MAX_WEIGHT):
            break
        end = seq
    if end == cursor:
        return None
    rows = connection.execute(select(comparisons).where(c.seq > cursor, c.seq <= end).order_by(c.seq)).all()
    rows = [row for row in rows if row.run_id not in omitted]
    batch = _batch(connection, [], {row.run_id for row in rows}, set())
    return replace(batch, comparisons=[comparison_of(row) for row in rows]), end


def _after(connection: Connection, cursor: int, limit: int, omitted: set[str]) -> tuple[Batch, int] | None:
    def following(table: Any, count: int) -> list[Any]:
        return list(connection.execute(select(table).where(table.c.seq > cursor).order_by(table.c.seq).limit(count)))

    sizes = (runs, _MAX_HEADS), (studies, _MAX_HEADS), (builds, _MAX_HEADS), (trials, limit)
    pages = [(following(table, size), size) for table, size in sizes]
    run_rows, study_rows, build_rows, trial_rows = (rows for rows, _ in pages)
    if not any(rows for rows, _ in pages):
        return None
    end = min((rows[-1].seq for rows, size in pages if len(rows) == size), default=queries.last_number(connection))
    weight, touched = 0, set()
    for row in trial_rows:
        weight += len(row.samples) + len(row.message) + len(row.config) + len(row.notes)
        touched.add(row.study_id)
        if weight > _MAX_WEIGHT or len(touched) > _MAX_HEADS:
            end = min(end, row.seq)
            break
    trial_rows = [row for row in trial_rows if row.seq <= end]
    if trial_rows and (last := trial_rows[-1]).round_id:  # a round travels whole, and its numbers have no gaps
        same_round = trials.c.study_id == last.study_id, trials.c.round_id == last.round_id
        end = max(end, connection.scalar(select(func.max(trials.c.seq)).where(*same_round)) or 0)
    trial_rows = [row for row in trial_rows if row.run_id not in omitted]
    run_ids = {row.id for row in run_rows if row.seq <= end} - omitted
    study_ids = {row.id for row in study_rows if row.seq <= end and not (omitted and row.seen == WITHDRAWN)}
    study_ids |= {row.study_id for row in trial_rows}
    built = [codec.build_of(row.body) for row in build_rows if row.seq <= end]
    return replace(_batch(connection, trial_rows, run_ids, study_ids), builds=built), end


def _batch(connection: Connection, trial_rows: list[Any], run_ids: set[str], study_ids: set[str]) -> Batch:
    alone: dict[str, list[Trial]] = defaultdict(list)
    for row in trial_rows:
        if row.round_id is None:
            alone[row.study_id].append(codec.trial_row(row).trial)
            run_ids.add(row.run_id)
    heads = list(rows_in(connection, select(rounds), rounds.c.id, {row.round_id for row in trial_rows} - {None}))
    together: dict[str, list[Round]] = defaultdict(list)
    for head, round_ in zip(heads, queries.rounds_of(connection, heads, codec.Flags()), strict=True):
        together[head.study_id].append(round_)
        run_ids.update([round_.run_id], (trial.run_id for trial in round_.trials))
    rows = list(rows_in(connection, select(studies), studies.c.id, study_ids))
    described = zip(rows, queries.studies_of(connection, rows), strict=True)
    findings = [Findings(study, alone[row.id], together[row.id], _seen(connection, row)) for row, study in described]
    found = with_ids(connection, run_ids)
    return Batch(
        [each.run for each in found],
        findings,
        {each.run.id: each.progress for each in found},
        endings={each.run.id: each.ending for each in found if each.ending},
        misdated=tuple(sorted(queries.misdated_among(connection, {*run_ids, *(head.id for head in heads)}))),
    )


def _seen(connection: Connection, study: Any) -> float:
    """A withdrawn study goes with its retracted run's date, by which the other database withdraws it too."""
    if study.seen != WITHDRAWN:
        return float(study.seen)
    return connection.scalar(select(func.max(sightings.c.seen)).where(sightings.c.study_id == study.id)) or 0.0
