"""Telling our databases from others, and bringing them up to date. Alembic is imported only when there is work."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect

from fusetune_core.errors import InputError

VERSIONS = ("0001", "0002")  # every schema ever released, oldest first. A reader takes any as it is
VERSION_TABLE = "fusetune_version"

_alembic = threading.Lock()  # Alembic keeps its context in a global


def stored_version(connection: Connection, name: str) -> str | None:
    """The schema's version, or None for an empty database. One that is not ours, or is newer, is refused."""
    tables = inspect(connection).get_table_names()
    if not tables:
        return None
    if VERSION_TABLE not in tables:
        raise InputError(f"{name} is not a fusetune database: it holds other tables, such as {tables[0]!r:.60}")
    version = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    if version not in VERSIONS:
        raise InputError(
            f"{name} was written by a newer fusetune (schema {version!r:.40}; this one reads up to {VERSIONS[-1]!r}). "
            "Run `pip install --upgrade fusetune`"
        )
    return str(version)


def upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with _alembic:
        command.upgrade(config, "head")
