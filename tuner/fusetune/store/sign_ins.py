"""Signed-in browsers."""

from fusetune.store.database import Database


class SignIns:
    def __init__(self, database: Database) -> None:
        self._database = database
