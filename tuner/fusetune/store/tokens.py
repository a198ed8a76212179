"""Access tokens, held only as hashes. Making, hashing and checking them is the server's work."""

import time
from dataclasses import asdict, replace

from sqlalchemy import insert, select, update

from fusetune.store.database import Database
from fusetune.store.errors import Conflict, NotFound
from fusetune.store.rules import MAX_NAME
from fusetune.store.schema import tokens
from fusetune.store.types import Token, check_text

_LIVE = tokens.c.revoked.is_(None)


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, hash_: str, *, name: str, role: str) -> Token:
        """A name is free again once its token is revoked; a hash never is."""
        token = Token(hash_, check_text("a token's name", name, MAX_NAME), role, time.time())
        with self._database.write() as connection:
            if connection.execute(select(tokens).where(_LIVE, tokens.c.name == token.name)).first():
                raise Conflict(f"a token is already named {token.name!r}: revoke it, or choose another name")
            if connection.execute(select(tokens).where(tokens.c.hash == hash_)).first():
                raise Conflict("that token has been used before: make a new one")
            connection.execute(insert(tokens).values(asdict(token)))
        return token

    def find(self, hash_: str) -> Token | None:
        """The token with this hash, unless it was revoked."""
        with self._database.read() as connection:
            row = connection.execute(select(tokens).where(_LIVE, tokens.c.hash == hash_)).first()
        return None if row is None else Token(*row)

    def all(self) -> list[Token]:
        """Oldest first, revoked ones included."""
        with self._database.read() as connection:
            return [Token(*row) for row in connection.execute(select(tokens).order_by(tokens.c.created))]

    def revoke(self, name: str) -> Token:
        named, now = (_LIVE, tokens.c.name == name.strip()), time.time()
        with self._database.write() as connection:
            if (row := connection.execute(select(tokens).where(*named)).first()) is None:
                raise NotFound(f"no token in use is named {name!r:.80}")
            connection.execute(update(tokens).where(*named).values(revoked=now))
        return replace(Token(*row), revoked=now)
