"""How far every study's search has come, read in bulk so that a large sweep resumes at once."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import case, func, select

from fusetune.store import queries
from fusetune.store.database import rows_in
from fusetune.store.schema import trials
from fusetune.store.store import Store
from fusetune_core.records import NOISY


class Tally(NamedTuple):
    searched: int = 0  # configs tried outside rounds
    last_trial: int = 0  # its place in the order of storing, which no clock can upset
    last_round: int = 0
    noisy: bool = False  # whether the last round was


def tallies(store: Store, study_ids: Collection[str]) -> dict[str, Tally]:
    """By study, for those that have trials."""
    c = trials.c
    alone, in_round = c.round_id.is_(None), c.round_id.is_not(None)
    query = select(
        c.study_id,
        func.count(case((alone, c.config)).distinct()),
        func.max(case((alone, c.seq))),
        func.max(case((in_round, c.seq))),
        func.max(case((in_round & (c.status == "ok") & ~c.notes.contains(f'"{NOISY}":'), c.seq))),
        func.max(case((in_round & c.notes.contains(f'"{NOISY}":'), c.seq))),
    ).group_by(c.study_id)
    with store._database.read() as connection:
        query = query.where(queries.live(connection, c.run_id))
        return {
            id_: Tally(searched, trial or 0, round_ or 0, (noisy or 0) > (quiet or 0))
            for id_, searched, trial, round_, quiet, noisy in rows_in(connection, query, c.study_id, study_ids)
        }
