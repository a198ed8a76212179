"""Copies a whole database as it is at one moment: into a SQLite file, and from one into an empty database."""

import os
import tempfile
from pathlib import Path

from sqlalchemy import Connection, delete, func, insert, inspect, select

from fusetune.store import schema
from fusetune.store.database import Database, is_current
from fusetune.store.store import open_store
from fusetune.store.upgrading import catch_up
from fusetune_core.errors import InputError
from fusetune_core.files import SQLITE_SIDECARS

Counts = dict[str, int]  # rows, by table

_ROWS = 2000  # held in memory at once
_LARGE = (schema.release_tables, schema.recordings)  # a row may be megabytes


def back_up(source: str, target: str, *, replace: bool = False) -> Counts:
    """The file appears only when it is whole. Only its owner may read it, as it holds the hashes of tokens."""
    path = Path(os.path.realpath(os.path.expanduser(target)))
    with open_store(source) as store:
        _check_target(store.name, target, path, replace)
        try:
            with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
                partial = Path(folder, path.name)
                with open_store(partial, create=True, wal=False) as copy:
                    counts = _copy(store._database, copy._database)
                partial.chmod(0o600)
                partial.replace(path)
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}") from None
    return counts


def restore(source: str, target: str) -> Counts:
    """All of it arrives, or nothing does."""
    with open_store(source) as backup, open_store(target, create=True) as store:
        return _copy(backup._database, store._database)


def _check_target(source: str, target: str, path: Path, replace: bool) -> None:
    if "://" in target or not target.strip():
        raise InputError("a backup is a SQLite file: give a file's name. `tune restore` loads it into Postgres")
    own = os.path.realpath(os.path.expanduser(source))
    if str(path) in (own + ending for ending in ("", *SQLITE_SIDECARS)):
        raise InputError(f"{target} is the database itself, or part of it: give the backup another name")
    if path.exists():
        if not replace:
            raise InputError(f"{target} exists. Give another name, or --force to replace an earlier backup")
        open_store(path).close()  # nothing else is ever replaced
    if any(Path(f"{path}{ending}").exists() for ending in SQLITE_SIDECARS):
        raise InputError(f"{target} is a database that is in use, or was not closed: give the backup another name")


def _copy(source: Database, target: Database) -> Counts:
    counts = dict.fromkeys(schema.metadata.tables, 0)
    with source.read() as reading, target.write() as writing:
        _check_empty(writing, target.name)
        writing.execute(delete(schema.clock))
        present = inspect(reading).get_table_names()
        for table in (table for table in schema.metadata.sorted_tables if table.name in present):
            query = select(table).execution_options(yield_per=1 if table in _LARGE else _ROWS)
            for rows in reading.execute(query).mappings().partitions():
                writing.execute(insert(table), list(map(dict, rows)))
                counts[table.name] += len(rows)
        if not is_current(reading):
            catch_up(writing)
    return counts


def _check_empty(connection: Connection, name: str) -> None:
    for table in schema.metadata.sorted_tables:
        if table is not schema.clock and connection.scalar(select(func.count()).select_from(table)):
            raise InputError(
                f"{name} is not empty: it has {table.name.replace('_', ' ')}. "
                "Restore into a new database, or add a backup's results to this one with `tune import`"
            )
