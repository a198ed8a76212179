"""The database that release 65a888b wrote, on either engine."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from alembic import command
from sqlalchemy import create_engine, delete, insert, inspect, select

from fusetune.store import open_store, schema

FIXTURE = Path(__file__).parents[1] / "tuner/store/fixtures/0001.sql"


def write_released(url, script=""):
    """Gives an empty database that release's tables, and the saved rows as `script` leaves them."""
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(sqlite3.connect(":memory:")) as saved:
        saved.executescript(FIXTURE.read_text(encoding="utf-8") + script)
        upgrade = command.upgrade
        patch.setattr(command, "upgrade", lambda config, _: upgrade(config, "0001"))
        source = create_engine("sqlite://", creator=lambda: saved)
        with open_store(url, create=True) as old, old._database.write() as target, source.connect() as reading:
            target.execute(delete(schema.clock))
            for table in schema.metadata.sorted_tables:
                if inspect(reading).has_table(table.name) and (rows := reading.execute(select(table)).mappings().all()):
                    target.execute(insert(table), list(map(dict, rows)))
