"""Signed-in browsers, each held as the hash of the key in its cookie. They do not count in the store's revision."""

import time
from collections.abc import Collection

from sqlalchemy import delete, insert, select

from fusetune.store.database import Database, rows_in
from fusetune.store.schema import sign_ins

MAX_PER_TOKEN = 64  # so that the table stays small, and no token's holder can sign another's out


class SignIns:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, hash_: str, token_hash: str, *, seconds: float) -> None:
        """Also drops every sign-in that has expired, and this token's oldest if it is at the limit."""
        c, now = sign_ins.c, time.time()
        surplus = select(c.hash).where(c.token_hash == token_hash).order_by(c.expires.desc()).offset(MAX_PER_TOKEN - 1)
        with self._database.write() as connection:
            connection.execute(delete(sign_ins).where((c.expires <= now) | c.hash.in_(surplus)))
            connection.execute(insert(sign_ins).values(hash=hash_, token_hash=token_hash, expires=now + seconds))

    def find(self, hashes: Collection[str]) -> dict[str, str]:
        """Those of `hashes` that are signed in, each with its token's hash."""
        c = sign_ins.c
        query = select(c.hash, c.token_hash).where(c.expires > time.time())
        with self._database.read() as connection:
            return {row.hash: row.token_hash for row in rows_in(connection, query, c.hash, hashes)}

    def end(self, hashes: Collection[str]) -> None:
        """Unknown hashes, which anyone can present, never make it wait for the writers' turn."""
        if found := self.find(hashes):
            with self._database.write() as connection:
                connection.execute(delete(sign_ins).where(sign_ins.c.hash.in_(found)))
