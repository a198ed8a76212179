"""The recordings that jobs handed in."""

from fusetune.store.database import Database


class Recordings:
    def __init__(self, database: Database) -> None:
        self._database = database
