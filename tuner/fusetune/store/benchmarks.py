"""Reads the history of benchmarks. A database from before they existed has none."""

from sqlalchemy import select

from fusetune.store.comparisons import with_runs
from fusetune.store.database import Database
from fusetune.store.schema import comparisons
from fusetune_core.records import Comparison, Run

_c = comparisons.c


class Benchmarks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def at_commit(self, sha: str) -> list[tuple[Comparison, Run]]:
        """Every comparison at this full sha, on any device and dirty or not, oldest first."""
        query = select(comparisons).where(_c.sha == sha).order_by(_c.created, _c.seq)
        with self._database.read() as connection:
            if not self._database.has_benchmarks(connection):
                return []
            return with_runs(connection, connection.execute(query))
