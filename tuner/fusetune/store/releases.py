"""Published tables. Releases only ever get added: a rollback is a new release with an older one's content."""

import re
import time
import zlib
from dataclasses import asdict
from functools import lru_cache

from sqlalchemy import Connection, func, insert, select

from fusetune.store import codec
from fusetune.store.database import Database
from fusetune.store.errors import Conflict, NotFound
from fusetune.store.rules import MAX_NAME, MAX_REASON
from fusetune.store.schema import release_tables, releases
from fusetune.store.types import Page, Release, check_page, check_text
from fusetune_core.errors import InputError
from fusetune_core.table import Table

_NAME = re.compile(r"(?!latest$|\d+$|[0-9a-fA-F]{64}$)[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_NEWEST_FIRST = select(releases).order_by(releases.c.number.desc())


class Releases:
    """A release is referred to by its number, by its name, by its table's sha256, or as `latest`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._content = lru_cache(2)(self._read_content)
        self._table = lru_cache(4)(lambda sha256: codec.table_of(self._content(sha256)))
        self._published: dict[str, Table] = {}  # the last two from this process, which the next page compares

    def latest(self) -> Release | None:
        with self._database.read() as connection:
            return _latest(connection)

    def get(self, reference: int | str) -> Release:
        with self._database.read() as connection:
            return _get(connection, reference)

    def page(self, offset: int = 0, limit: int = 100) -> Page[Release]:
        """Newest first."""
        check_page(offset, limit)
        with self._database.read() as connection:
            found = [Release(*row) for row in connection.execute(_NEWEST_FIRST.offset(offset).limit(limit))]
            return Page(found, connection.scalar(select(func.count()).select_from(releases)) or 0, offset, limit)

    def content(self, release: Release) -> bytes:
        """The table's file, byte for byte as it was published."""
        return self._content(release.sha256)

    def table(self, release: Release | None) -> Table:
        """With no release, the empty table."""
        if release is None:
            return Table()
        table = self._published.get(release.sha256)
        return self._table(release.sha256) if table is None else table

    def publish(
        self,
        table: Table,
        *,
        reviewed_against: int | None,
        reviewed_sha256: str | None = None,
        who: str,
        note: str = "",
        name: str | None = None,
    ) -> Release:
        """`reviewed_against` is the release that the publisher compared with, or None if there was none."""
        body = zlib.compress(table.dumps().encode(), 1)
        with self._database.write() as connection:
            latest = _still_latest(connection, reviewed_against, (reviewed_sha256 or table.sha256).strip().lower())
            if reviewed_sha256 is not None and reviewed_sha256.strip().lower() != table.sha256:
                raise Conflict("results or rules have changed since this table was reviewed. Review the new difference")
            if not table.entries and not table.bans:
                raise InputError("there is nothing to publish: no problem has a winner yet")
            if connection.scalar(select(releases.c.number).where(releases.c.sha256 == table.sha256).limit(1)) is None:
                connection.execute(insert(release_tables).values(sha256=table.sha256, body=body))
            self._published = dict([*self._published.items()][-1:]) | {table.sha256: table}
            return _add(connection, latest, table.sha256, len(table.entries), who, note, name)

    def rollback(self, to: int | str, *, reviewed_against: int | None, who: str, note: str = "") -> Release:
        with self._database.write() as connection:
            older = _get(connection, to)
            latest = _still_latest(connection, reviewed_against, older.sha256)
            return _add(connection, latest, older.sha256, older.entries, who, note, None, older.number)

    def _read_content(self, sha256: str) -> bytes:
        with self._database.read() as connection:
            query = select(release_tables.c.body).where(release_tables.c.sha256 == sha256)
            return zlib.decompress(connection.execute(query).scalar_one())


def _latest(connection: Connection) -> Release | None:
    row = connection.execute(_NEWEST_FIRST.limit(1)).first()
    return None if row is None else Release(*row)


def _get(connection: Connection, reference: int | str) -> Release:
    text, query = str(reference).strip(), _NEWEST_FIRST.limit(1)
    if re.fullmatch("[0-9a-fA-F]{64}", text):
        query = query.where(releases.c.sha256 == text.lower())
    elif text != "latest":
        numbered = re.fullmatch("[0-9]{1,9}", text)
        query = query.where(releases.c.number == int(text) if numbered else releases.c.name == text)
    if (row := connection.execute(query).first()) is None:
        raise NotFound("nothing has been published yet" if text == "latest" else f"there is no release {text!r:.80}")
    return Release(*row)


def _still_latest(connection: Connection, reviewed_against: int | None, sha256: str) -> Release | None:
    latest = _latest(connection)
    if (latest.number if latest else None) != (reviewed_against or None):
        news = f"{latest.who} published release {latest.number}" if latest else "nothing has been published"
        if latest and latest.sha256 == sha256:
            raise Conflict(f"{news} with the same content, so it is already live")
        raise Conflict(f"{news}, which is not what this change was reviewed against. Review the new difference")
    return latest


def _add(
    connection: Connection,
    latest: Release | None,
    sha256: str,
    entries: int,
    who: str,
    note: str,
    name: str | None,
    restores: int | None = None,
) -> Release:
    if latest and latest.sha256 == sha256:
        raise InputError(f"nothing would change: release {latest.number}, the latest, already has this content")
    if name and not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r:.80} cannot name a release: use up to 64 letters, digits, dots, dashes and underscores, "
            "and not a plain number, a hash or `latest`"
        )
    if name and (taken := connection.scalar(select(releases.c.number).where(releases.c.name == name))):
        raise InputError(f"release {taken} is already named {name}, and releases never change")
    note, who = check_text("the note", note, MAX_REASON, required=False), check_text("the person's name", who, MAX_NAME)
    release = Release(
        latest.number + 1 if latest else 1, name or None, sha256, entries, note, who, time.time(), restores
    )
    connection.execute(insert(releases).values(asdict(release)))
    return _get(connection, release.number)
