"""Works out studies' summaries again from what is stored, when a run no longer counts as it did."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from sqlalchemy import Connection, bindparam, func, select, update

from fusetune.stats.chronology import discounted
from fusetune.store import queries
from fusetune.store.database import chunks, rows_in
from fusetune.store.schema import WITHDRAWN, misdated, runs, sightings, studies, trials
from fusetune_core.records import Study
from fusetune_core.types import canonical


class Dates:
    """What each sighting of a study is worth. One without a run belongs to the run that started at its date."""

    def __init__(self, connection: Connection) -> None:
        self.retracted = queries.retracted(connection)
        starts = {row[0] for row in rows_in(connection, select(runs.c.started), runs.c.id, self.retracted)}
        self._void = starts | set(map(discounted, starts))
        self._misdated = set(connection.scalars(select(runs.c.started).join(misdated, misdated.c.id == runs.c.id)))

    def worth(self, run_id: str, seen: float) -> float:
        if run_id in self.retracted or (not run_id and seen in self._void):
            return WITHDRAWN
        return discounted(seen) if seen in self._misdated else seen


def sighting_date(connection: Connection, study: Study, started: float) -> float:
    """When a run asked for a study: at its start, or just after another environment that a wrong clock puts later."""
    c, s = studies.c, sightings.c
    rivals = c.kernel == study.problem.kernel, c.device == study.device.key, c.environment != study.environment.key
    future = connection.scalars(select(s.study_id).where(s.seen > max(started, time.time()))).all()
    found = rows_in(connection, select(c.seen).where(*rivals), c.id, set(future))
    return max([started, *(row.seen + 1e-3 for row in found)])


def studies_of_runs(connection: Connection, run_ids: Iterable[str]) -> set[str]:
    c, found = sightings.c, set[str]()
    for id_, started in rows_in(connection, select(runs.c.id, runs.c.started), runs.c.id, run_ids):
        dated = connection.execute(select(c.study_id, c.run_id).where(c.seen.in_([started, discounted(started)]))).all()
        found.update(connection.scalars(select(c.study_id).where(c.run_id == id_)))
        found |= {study for study, _ in dated} - {study for study, run in dated if run}
    return found


def summarise(connection: Connection, ids: Collection[str], revision: int) -> None:
    if not ids:
        return
    dates, c = Dates(connection), trials.c
    counted = select(c.study_id, c.status, func.count(), func.max(c.created)).where(queries.live(connection, c.run_id))
    for chunk in chunks(sorted(ids)):
        statuses: dict[str, Counter[str]] = defaultdict(Counter)
        updated: dict[str, float] = defaultdict(float)
        worths = defaultdict(list)
        for id_, run_id, seen in rows_in(connection, select(sightings), sightings.c.study_id, chunk):
            worths[id_].append(dates.worth(run_id, seen))
        kept = [id_ for id_, own in worths.items() if max(own) != WITHDRAWN]  # a trial is a sighting too
        for id_, status, count, last in rows_in(connection, counted.group_by(c.study_id, c.status), c.study_id, kept):
            statuses[id_][status], updated[id_] = count, max(updated[id_], last)
        changes = [
            {"key": id_, "statuses": canonical(statuses[id_]), "updated": updated[id_], "revision": revision}
            | {"seen": max(worths[id_], default=0.0)}
            for id_ in chunk
        ]
        connection.execute(update(studies).where(studies.c.id == bindparam("key")), changes)
