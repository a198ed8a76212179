"""Where sweeps found the kernels that are not installed, so that a later one can tune them again with no spec.

An origin names code. So it stays in the database that its sweep wrote to: no batch or import carries one.
"""

import json
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sqlalchemy import delete, insert, select

from fusetune.store.database import Database, is_current
from fusetune.store.packing import pack, pack_launches, unpack_launches
from fusetune.store.schema import recordings
from fusetune.store.types import digest
from fusetune_core.origins import Origin
from fusetune_core.types import canonical

_KIND = "origin"


class Origins:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Origin]:
        """One for each kernel and user, oldest first."""
        query = select(recordings).where(recordings.c.kind == _KIND).order_by(recordings.c.created, recordings.c.id)
        with self._database.read() as connection:
            return [_origin(row) for row in connection.execute(query)] if is_current(connection) else []

    def add(self, origins: Iterable[Origin]) -> None:
        """Each replaces what its user stored for that kernel, but for the launches of other problems."""
        for origin in origins:
            id_ = digest(canonical([origin.kernel, origin.user]))
            with self._database.write() as connection:
                if row := connection.execute(select(recordings).where(recordings.c.id == id_)).first():
                    before = _origin(row)
                    if (origin := replace(origin, launches={**before.launches, **origin.launches})) == before:
                        continue
                    connection.execute(delete(recordings).where(recordings.c.id == id_))
                summary = canonical({"reference": origin.reference, "choices": origin.choices})
                values = {"id": id_, "name": origin.kernel, "who": origin.user, "kind": _KIND, "summary": summary}
                packed = {"calls": pack([]), "launches": pack_launches(origin.launches)}
                connection.execute(insert(recordings).values(seq=0, created=time.time(), **values, **packed))


def _origin(row: Any) -> Origin:
    return Origin(row.name, row.who, **json.loads(row.summary), launches=unpack_launches(row.launches))
