"""Drops the samples that no decision needs. A pruned trial keeps its status, its notes and its median."""

import json
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, func, select, update

from fusetune.store import queries
from fusetune.store.database import chunks, rows_in
from fusetune.store.decisions import forget
from fusetune.store.outbox import sent_to_all
from fusetune.store.schema import trials
from fusetune.store.store import Store
from fusetune.store.types import StudyRow
from fusetune_core.records import PRUNED
from fusetune_core.types import canonical

KEPT_RUNS = 2  # a current study keeps the last rounds of this many runs, so that the newest can be retracted
_SAMPLE = struct.Struct("<d")
_STUDIES = 200  # in one transaction, so that nodes can write in between


class Pruned(NamedTuple):
    """Trials that lost their samples, and those that would have had they been sent to every known server."""

    stale: int = 0
    superseded: int = 0
    samples: int = 0
    unsent: int = 0

    @property
    def trials(self) -> int:
        return self.stale + self.superseded

    @property
    def bytes(self) -> int:
        return self.samples * _SAMPLE.size


def prune(store: Store, *, dry_run: bool = False) -> Pruned:
    total, database = Pruned(), store._database
    for rows in chunks(store.catalog().rows, _STUDIES):
        with database.read() if dry_run else database.write() as connection:
            found, sent = list(_needless(connection, rows)), sent_to_all(connection)
            ready = [(row, trial) for row, trial in found if trial.seq <= sent]
            stale = sum(bool(row.stale) for row, _ in ready)
            samples = sum(trial.size // _SAMPLE.size - 1 for _, trial in ready)
            own = stale, len(ready) - stale, samples, len(found) - len(ready)
            total = Pruned(*map(sum, zip(total, own, strict=True)))
            if ready and not dry_run:
                changes = [_pruned(trial) for _, trial in ready]
                connection.execute(update(trials).where(trials.c.seq == bindparam("key")), changes)
                forget(connection, sorted({trial.round_id for _, trial in ready} - {None}))
    if total.trials and not dry_run:
        database.compact()
    return total


def _pruned(trial: Any) -> dict[str, Any]:
    notes = json.loads(trial.notes or "{}") | {PRUNED: trial.size // _SAMPLE.size}
    return {"key": trial.seq, "samples": _SAMPLE.pack(trial.median), "notes": canonical(notes)}


def _needless(connection: Connection, rows: Sequence[StudyRow]) -> Iterator[tuple[StudyRow, Any]]:
    ids, c = [row.id for row in rows], trials.c
    flags, pins = queries.flags_of(connection, ids), [r for r in queries.active_rules(connection) if r.kind == "pin"]
    heads, stored = queries.round_heads(connection, ids, flags), defaultdict(list)
    columns = c.seq, c.study_id, c.round_id, c.config, c.median, c.notes, func.length(c.samples).label("size")
    for trial in rows_in(connection, select(*columns).where(queries.live(connection, c.run_id)), c.study_id, ids):
        stored[trial.study_id].append(trial)
    for row in rows:
        pinned = {pin.config.key for pin in pins if pin.covers(row.study.problem, row.study.device)}
        kept = _kept_rounds(heads[row.id], flags.noisy, 1 if row.stale else KEPT_RUNS)
        kept |= {trial.round_id for trial in stored[row.id] if trial.config in pinned}  # a round is pruned whole
        closed = max((t.seq for t in stored[row.id] if t.round_id and t.round_id not in flags.noisy), default=0)
        for trial in stored[row.id]:
            if trial.round_id:
                needed = trial.round_id in kept
            else:  # a search that no quiet round has closed chooses its finalists from the samples
                searching = not row.stale and (trial.seq > closed or queries.noise_in(trial.notes))
                needed = bool(searching) or trial.config in pinned
            if not needed and trial.size > _SAMPLE.size:
                yield row, trial


def _kept_rounds(heads: Sequence[Any], noisy: Collection[str | None], runs: int) -> set[str]:
    """Those that can decide, as they stand or once any `runs - 1` runs are retracted. `heads` are oldest first."""
    last: dict[bool, dict[str, str]] = {False: {}, True: {}}
    for head in reversed(heads):
        if len(of_kind := last[head.id in noisy]) < runs:
            of_kind.setdefault(head.run_id, head.id)
    return {id_ for of_kind in last.values() for id_ in of_kind.values()}
