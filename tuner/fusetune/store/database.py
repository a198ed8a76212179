"""Connections and transactions. This is the one place that commits, rolls back, or meets a driver's errors."""

import contextlib
import importlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, Table, create_engine, exc, make_url

from fusetune.store import versions
from fusetune.store.errors import StoreError
from fusetune.store.sqlite import choose_journal, sqlite_engine
from fusetune_core.errors import FusetuneError, InputError

T = TypeVar("T")

_WRITERS_LOCK = int.from_bytes(b"fusetune", "big")
_CURRENT = "fusetune schema is current"
_CHUNK = 500  # values in one IN clause
_READ_ONLY = ("SQLITE_READONLY", "25006", "42501")
_FULL = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "53100")


class Database:
    """Writers take turns, in Postgres as in SQLite: that keeps summaries exact, and rules out deadlocks.

    `upgraded` is called in the transaction that migrates an older database.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        write: bool,
        create: bool,
        wal: bool,
        upgraded: Callable[[Connection], None] | None = None,
    ) -> None:
        target = _parse(os.fspath(location))
        self._current = True
        self._writable, self._turn = write, threading.Lock()
        self._secrets: list[str] = []
        if isinstance(target, Path):
            self.name, path = str(target), Path(os.path.realpath(os.path.expanduser(target)))
            self._engine = sqlite_engine(path, self.name, write=write, create=create)
            self._begin_read, self._begin_write = "BEGIN", ["BEGIN IMMEDIATE"]
        else:
            self.name = target.set(drivername="postgresql", query={}).render_as_string(hide_password=True)
            self._secrets = [str(each) for each in (target.password, target.query.get("password")) if each]
            self._engine = _postgres_engine(target)
            self._begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
            self._begin_write = [
                "BEGIN ISOLATION LEVEL READ COMMITTED",
                "SET LOCAL idle_in_transaction_session_timeout = '2min'",  # a lost node must not keep the turn
                f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})",
            ]
        try:
            self._prepare(create, upgraded)
            if write and isinstance(target, Path):
                choose_journal(self._engine, path, wal=wal)
        except BaseException:
            self.close()
            raise

    def _prepare(self, create: bool, upgraded: Callable[[Connection], None] | None) -> None:
        try:
            with self.read() as connection:
                version = versions.stored_version(connection, self.name)
        except StoreError as error:
            raise InputError(str(error)) from None
        if version is None and not create:
            raise InputError(f"{self.name} holds no results yet. `tune run` adds some")
        self._current = self._writable or version == versions.VERSIONS[-1]
        if self._writable and version != versions.VERSIONS[-1]:
            with self.write() as connection:
                version = versions.stored_version(connection, self.name)  # another writer may have come first
                versions.upgrade(connection)
                if upgraded and version in versions.VERSIONS[:-1]:
                    upgraded(connection)
        elif self._writable and self._engine.name == "postgresql":
            with self.write() as connection:  # a standby or a reader's role is found now, not after the first trial
                connection.exec_driver_sql("UPDATE clock SET seq = seq WHERE false")

    def compact(self) -> None:
        """Frees the space that changed rows have left. SQLite's file shrinks, and Postgres uses the space again."""
        with self._turn, self._transaction([]) as connection:
            if self._engine.name == "sqlite":
                connection.exec_driver_sql("VACUUM")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            else:
                connection.exec_driver_sql("VACUUM trials")

    def close(self) -> None:
        self._engine.dispose()

    def read(self) -> contextlib.AbstractContextManager[Connection]:
        """A transaction that sees one moment of the database."""
        return self._transaction([self._begin_read])

    @contextlib.contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that commits whole or not at all."""
        if not self._writable:
            raise InputError(f"the database {self.name} was opened read-only")
        with self._turn, self._transaction(self._begin_write) as connection:
            yield connection

    @contextlib.contextmanager
    def _transaction(self, opening: Sequence[str]) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                for statement in opening:
                    connection.exec_driver_sql(statement)
                # A writer may migrate the database while a reader has it open.
                connection.info[_CURRENT] = self._current or versions.stored_version(connection, self.name) != "0001"
                yield connection
        except exc.DBAPIError as error:
            raise self._translate(error) from None
        except exc.TimeoutError:
            raise StoreError(f"the database {self.name} is too busy: no connection came free") from None

    def _translate(self, error: exc.DBAPIError) -> FusetuneError:
        code = str(getattr(error.orig, "sqlite_errorname", None) or getattr(error.orig, "sqlstate", ""))
        cause = " ".join(str(error.orig).partition("\n")[0].split())
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        if code == "SQLITE_NOTADB":
            return InputError(f"{self.name} is not a fusetune database: it is not a SQLite file")
        if code.startswith(_READ_ONLY):
            return InputError(f"the database {self.name} is read-only or closed to this user ({cause})")
        if code in _FULL:
            return StoreError(
                f"cannot write to {self.name}: the disk is full or a quota is reached ({cause}). "
                "Everything stored so far is safe; free some space and run the same command again"
            )
        if code.startswith("SQLITE_CORRUPT"):
            return StoreError(f"the database {self.name} is damaged or truncated ({cause})")
        return StoreError(f"cannot use the database {self.name}: {cause}")


def _parse(location: str) -> Path | URL:
    """No message here quotes the location: it may hold a password."""
    if not location.strip() or "\0" in location:
        raise InputError("the database's name is empty or unprintable: give a file or a postgresql:// URL")
    scheme = re.match(r"\s*([a-z][a-z0-9]*)(\+\w+)?://|\s*(postgres(?:ql)?):", location, re.IGNORECASE)
    if not scheme:
        if re.search(r"(^|\s)password\s*=|:[^/]*@.*[:/]", location):
            raise InputError("give Postgres as a URL: postgresql://user:password@host:port/database")
        return Path(location)
    kind = (scheme[1] or scheme[3]).lower()
    if kind not in ("sqlite", "postgres", "postgresql"):
        raise InputError(f"a database is a SQLite file or a postgresql:// URL, not {kind}://")
    try:
        url = make_url(location.strip())
    except (exc.ArgumentError, ValueError):
        url = None
    if kind == "sqlite":
        if not (url and url.database):
            raise InputError("a SQLite URL names a file, as in sqlite:///results.db")
        return Path(url.database)
    if url is None or "@" in f"{url.host}{url.database}{list(url.query)}":
        raise InputError(
            "the database URL is not of the form postgresql://user:password@host:port/database. "
            "In a password, write @ as %40 and / as %2F"
        )
    return url


def _postgres_engine(url: URL) -> Engine:
    url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query})
    try:
        return create_engine(url, isolation_level="AUTOCOMMIT", pool_pre_ping=True)
    except ImportError:
        raise InputError("Postgres needs its driver: run `pip install 'fusetune[postgres]'`") from None
    except exc.ArgumentError:
        raise InputError("the database URL has a host or port that cannot be read") from None


def is_current(connection: Connection) -> bool:
    """Whether the tables that came after revision 0001 exist. Only a reader meets a database without them."""
    return bool(connection.info[_CURRENT])


def insert_missing(connection: Connection, table: Table, rows: Sequence[dict[str, Any]]) -> None:
    """Inserts the rows whose primary key is not stored yet."""
    if rows:
        dialect = importlib.import_module(f"sqlalchemy.dialects.{connection.dialect.name}")
        connection.execute(dialect.insert(table).on_conflict_do_nothing(), rows)


def chunks(values: Sequence[T], size: int = _CHUNK) -> Iterator[Sequence[T]]:
    return (values[start : start + size] for start in range(0, len(values), size))


def rows_in(connection: Connection, query: Any, column: Any, values: Iterable[str] | Iterable[int]) -> Iterator[Any]:
    """The rows of `query` whose `column` is one of any number of `values`."""
    for chunk in chunks(sorted(values)):
        yield from connection.execute(query.where(column.in_(chunk))).all()
