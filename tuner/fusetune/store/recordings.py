"""The recordings that jobs handed in."""

import hashlib
import json
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, insert, select

from fusetune.store import codec, queries
from fusetune.store.database import Database, is_current
from fusetune.store.errors import NotFound
from fusetune.store.origins import Origins
from fusetune.store.packing import pack, pack_launches, unpack, unpack_launches
from fusetune.store.pushed import Called, Launches, Pushed, Receipt
from fusetune.store.schema import recordings
from fusetune_core.fields import Record
from fusetune_core.types import Problem, canonical

MAX_KEPT = 1000  # recordings. Past this or the next, the oldest are dropped
MAX_KEPT_PROBLEMS = 250_000  # summed over the recordings

_KIND = "pushed"
_OURS = recordings.c.kind == _KIND

_Rows = Sequence[Sequence[Any]]  # the column `calls`: the fields of each `Called`, with keys for the first two


@dataclass(frozen=True)
class RecordingRow(Record):
    id: str
    name: str
    who: str
    created: float
    problems: int
    calls: int


@dataclass(frozen=True, eq=False)
class Demand:
    """The recordings at one moment, newest first, and their calls added up."""

    recordings: Sequence[RecordingRow] = ()
    called: Sequence[Called] = ()


class Recordings:
    def __init__(self, database: Database) -> None:
        self._database, self.origins = database, Origins(database)
        self._demand, self._seqs, self._refreshing = Demand(), list[int](), threading.Lock()

    def add(self, pushed: Pushed, *, who: str) -> Receipt:
        """A recording that is stored adds nothing. One that has grown since takes the place of its earlier state."""
        rows = sorted(map(_row, pushed.called), key=lambda row: row[:2])
        id_ = hashlib.sha256(canonical([row[:3] for row in rows]).encode()).hexdigest()[:16]
        calls, marks = sum(each.calls for each in pushed.called), list(pushed.marks)
        guessed = sum(each.work is None for each in pushed.called)
        summary = canonical({"problems": len(rows), "calls": calls, "marks": marks, "guessed": guessed})
        values = {"id": id_, "name": pushed.name, "who": who, "kind": _KIND, "summary": summary}
        packed = {"calls": pack(rows), "launches": pack_launches(pushed.launches)}
        with self._database.write() as connection:
            stored = {row.id: json.loads(row.summary) for row in _listed(connection)}
            for other, held in stored.items():
                if other == id_ and guessed < held["guessed"]:
                    break  # the same calls, with the bytes and FLOPs of more of them
                if other == id_ or (_begins(held["marks"], marks) and _includes(_rows(connection, other), rows)):
                    return Receipt(other, len(rows), calls, 0)
            earlier = [other for other, held in stored.items() if other == id_ or _begins(marks, held["marks"])]
            replaced = {other: stored.pop(other) for other in earlier if _includes(rows, _rows(connection, other))}
            dropped = _overflow(len(rows), stored)
            connection.execute(delete(recordings).where(recordings.c.id.in_([*replaced, *dropped])))
            (seq,) = queries.take_numbers(connection, 1)
            connection.execute(insert(recordings).values(seq=seq, created=time.time(), **values, **packed))
        known = max((held["calls"] for held in replaced.values()), default=0)
        return Receipt(id_, len(rows), calls, calls - known, len(dropped))

    def remove(self, id_: str) -> RecordingRow:
        with self._database.write() as connection:
            found = next((row for row in _listed(connection) if row.id == id_), None)
            if found is None:
                raise NotFound(f"there is no recording {id_!r:.80}")
            connection.execute(delete(recordings).where(recordings.c.id == id_))
            queries.take_numbers(connection, 1)  # so that open pages refresh
        return _recording(found)

    def demand(self) -> Demand:
        """The same object for as long as no recording is added or removed."""
        with self._refreshing, self._database.read() as connection:
            if is_current(connection):
                query = select(recordings.c.seq).where(_OURS).order_by(recordings.c.seq.desc())
                if (seqs := list(connection.scalars(query))) != self._seqs:
                    listed = _listed(connection)
                    called = _summed((_rows(connection, row.id) for row in listed), self._demand)
                    self._demand, self._seqs = Demand([_recording(row) for row in listed], called), seqs
            return self._demand

    def launches(self, problems: Collection[Problem]) -> Launches:
        """Those of the newest recording that has any, for each of these problems."""
        found = {}
        with self._database.read() as connection:
            for row in reversed(_listed(connection)):
                packed = connection.scalar(select(recordings.c.launches).where(recordings.c.id == row.id))
                found.update(
                    {problem: each for problem, each in unpack_launches(packed).items() if problem in problems}
                )
        return found


def _listed(connection: Connection) -> Sequence[Any]:
    c = recordings.c
    return connection.execute(
        select(c.id, c.name, c.who, c.created, c.summary).where(_OURS).order_by(c.seq.desc())
    ).all()


def _recording(row: Any) -> RecordingRow:
    summary = json.loads(row.summary)
    return RecordingRow(row.id, row.name, row.who, row.created, summary["problems"], summary["calls"])


def _row(called: Called) -> tuple[Any, ...]:
    return called.problem.key, called.device.key if called.device else "", *called[2:]


def _rows(connection: Connection, id_: str) -> _Rows:
    return unpack(connection.execute(select(recordings.c.calls).where(recordings.c.id == id_)).scalar_one())


def _begins(longer: Sequence[str], shorter: Sequence[str]) -> bool:
    """Whether one file begins with the other's lines, as far as their marks can tell."""
    return bool(shorter) and longer[: len(shorter)] == shorter


def _includes(longer: _Rows, shorter: _Rows) -> bool:
    counts = {(problem, device): calls for problem, device, calls, *_ in longer}
    return all(counts.get((problem, device), 0) >= calls for problem, device, calls, *_ in shorter)


def _overflow(problems: int, newest_first: dict[str, Any]) -> list[str]:
    """The recordings that must go to make room for one more, of so many problems."""
    for at, held in enumerate(newest_first.values()):
        if at + 1 >= MAX_KEPT or (problems := problems + held["problems"]) > MAX_KEPT_PROBLEMS:
            return list(newest_first)[at:]
    return []


def _summed(newest_first: Iterable[_Rows], before: Demand) -> list[Called]:
    totals: dict[tuple[str, str], list[Any]] = {}
    for rows in newest_first:
        for problem, device, calls, work, unrepeatable in rows:
            total = totals.setdefault((problem, device), [0, None, unrepeatable])
            total[:] = total[0] + calls, total[1] or work, total[2] and unrepeatable
    parsed = {each.problem.key: each.problem for each in before.called}
    return [
        Called(
            parsed.get(problem) or codec.problem_of(problem),
            codec.device_of(device) if device else None,
            calls,
            work and (work[0], work[1]),
            unrepeatable,
        )
        for (problem, device), (calls, work, unrepeatable) in totals.items()
    ]
