"""Fills in what the tables that came after revision 0001 would hold had they always been there."""

import time

from sqlalchemy import Connection, insert, literal, select, union

from fusetune.stats.chronology import SKEW_SECONDS
from fusetune.store import ceilings, queries
from fusetune.store.database import insert_missing
from fusetune.store.decisions import redecide
from fusetune.store.schema import misdated, rounds, runs, sightings, studies, trials
from fusetune.store.summaries import studies_of_runs, summarise


def catch_up(connection: Connection) -> None:
    asked = select(studies.c.id, literal(""), studies.c.seen).where(studies.c.seen > 0)
    tried = select(trials.c.study_id, trials.c.run_id, runs.c.started).join(runs)
    connection.execute(insert(sightings).from_select(list(sightings.c), union(asked, tried)))

    horizon = time.time() + SKEW_SECONDS
    future_runs = connection.scalars(select(runs.c.id).where(runs.c.started > horizon)).all()
    future_rounds = connection.execute(select(rounds.c.id, rounds.c.study_id).where(rounds.c.created > horizon)).all()
    insert_missing(connection, misdated, [{"id": id_} for id_ in (*future_runs, *(row.id for row in future_rounds))])

    undecided = ceilings.revise(connection, connection.scalars(select(runs.c.device).distinct()).all())
    undecided |= {row.study_id for row in future_rounds}
    if undecided or future_runs:
        revision = queries.take_numbers(connection, 1)[0]
        summarise(connection, studies_of_runs(connection, future_runs), revision)
        redecide(connection, undecided, queries.active_rules(connection), revision)
