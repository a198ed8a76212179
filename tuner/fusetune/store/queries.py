"""Reads that several parts of the store share. Each runs in its caller's transaction."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, select, true, update

from fusetune.stats.chronology import Stamp, followed, order
from fusetune.store import codec, schema
from fusetune.store.database import is_current, rows_in
from fusetune.store.types import Rule
from fusetune_core.records import FOLLOWS, NOISY, Round, Study, Trial

_NOTES_NOISE = schema.trials.c.notes.contains(f'"{NOISY}":')


def take_numbers(connection: Connection, count: int) -> range:
    """`count` numbers above all that were ever taken."""
    connection.execute(update(schema.clock).values(seq=schema.clock.c.seq + count))
    last = last_number(connection)
    return range(last - count + 1, last + 1)


def last_number(connection: Connection) -> int:
    return int(connection.execute(select(schema.clock.c.seq)).scalar_one())


def studies_of(connection: Connection, rows: Sequence[Any]) -> list[Study]:
    wanted = {id_ for row in rows for id_ in (row.axes_id, row.spaces_id)}
    found = rows_in(connection, select(schema.documents), schema.documents.c.id, wanted)
    documents = {row.id: row.body for row in found}
    return [codec.study_of(row, documents) for row in rows]


def retracted(connection: Connection) -> set[str]:
    """The ids of the runs that are retracted."""
    c = schema.retractions.c
    return set(connection.scalars(select(c.run_id).where(c.undone.is_(None)))) if is_current(connection) else set()


def live(connection: Connection, run_id: ColumnElement[str]) -> ColumnElement[bool]:
    """The condition that leaves out what retracted runs stored. Every read of results has it."""
    ids = retracted(connection)
    return run_id.not_in(sorted(ids)) if ids else true()


def flags_of(connection: Connection, study_ids: Collection[str]) -> codec.Flags:
    """A round with an implausible time counts as noisy: whatever spoiled one time may have spoiled the others."""
    noisy = _noisy_rounds(connection, study_ids)
    if not is_current(connection):
        return codec.Flags(noisy)
    found = sorted(implausible_in(connection, study_ids), key=lambda row: row.trial_id)
    noisy |= {row.round_id: row.cause for row in found if row.round_id and row.round_id not in noisy}
    r = schema.rounds.c
    dated = rows_in(connection, select(r.id).join(schema.misdated, schema.misdated.c.id == r.id), r.study_id, study_ids)
    return codec.Flags(noisy, {row.trial_id: row.cause for row in found}, {row.id for row in dated})


def implausible_in(connection: Connection, study_ids: Collection[str]) -> list[Any]:
    table = schema.implausible
    return list(rows_in(connection, select(table), table.c.study_id, study_ids)) if is_current(connection) else []


def misdated_among(connection: Connection, ids: Iterable[str]) -> set[str]:
    c = schema.misdated.c
    return {row.id for row in rows_in(connection, select(c.id), c.id, ids)} if is_current(connection) else set()


def round_heads(connection: Connection, study_ids: Collection[str], flags: codec.Flags) -> dict[str, list[Any]]:
    """By study, the rows of its rounds, oldest first."""
    r, t = schema.rounds.c, schema.trials.c
    query = select(schema.rounds).where(live(connection, r.run_id))
    heads: dict[str, dict[str, Any]] = {id_: {} for id_ in study_ids}
    for head in rows_in(connection, query, r.study_id, study_ids):
        heads[head.study_id][head.id] = head
    linked = select(t.round_id, t.notes).where(t.round_id.is_not(None), t.notes.contains(f'"{FOLLOWS}":'))
    several = [study for study, own in heads.items() if len(own) > 1]
    follows = {id_: followed(json.loads(notes)) for id_, notes in rows_in(connection, linked, t.study_id, several)}

    def stamp(head: Any) -> Stamp:
        return Stamp(head.id, head.created, follows.get(head.id, ()), head.id in flags.misdated)

    return {study: [own[id_] for id_ in order(map(stamp, own.values()))] for study, own in heads.items()}


def rounds_of(connection: Connection, rows: Iterable[Row[Any]], flags: codec.Flags) -> list[Round]:
    """Rows of `rounds`, each with its trials."""
    heads, trials = list(rows), schema.trials
    query = select(trials).where(trials.c.round_id.is_not(None)).order_by(trials.c.seq)
    members: dict[str | None, list[Trial]] = defaultdict(list)
    wanted = {head.id for head in heads}
    for row in rows_in(connection, query, trials.c.study_id, {head.study_id for head in heads}):
        if row.round_id in wanted:
            members[row.round_id].append(codec.trial_row(row, flags).trial)
    return [
        Round(h.run_id, tuple(members[h.id]), h.incumbent and codec.config_of(h.incumbent), h.id, h.created)
        for h in heads
    ]


def noise_in(notes: str) -> str:
    """The cause of noise in a trial's stored notes, or nothing."""
    return str(json.loads(notes).get(NOISY) or "") if NOISY in notes else ""


def _noisy_rounds(connection: Connection, study_ids: Collection[str]) -> dict[str | None, str]:
    """The cause of each noisy round of these studies, by the round's id."""
    c = schema.trials.c
    query = select(c.round_id, c.notes).where(c.round_id.is_not(None), _NOTES_NOISE).order_by(c.seq.desc())
    found = rows_in(connection, query, c.study_id, study_ids)
    return {round_id: cause for round_id, notes in found if (cause := noise_in(notes))}


def has_quiet_round(connection: Connection, run_id: str) -> bool | None:
    """Whether any of a run's rounds was quiet. None if it has no rounds."""
    r, t = schema.rounds.c, schema.trials.c
    own = select(r.id).where(r.run_id == run_id).limit(1)
    noisy = select(t.seq).where(t.study_id == r.study_id, t.round_id == r.id, _NOTES_NOISE).exists()
    if connection.scalar(own.where(~noisy)):
        return True
    return False if connection.scalar(own) else None


def active_rules(connection: Connection, kernels: Collection[str] | None = None) -> list[Rule]:
    query = select(schema.rules).where(schema.rules.c.lifted.is_(None)).order_by(schema.rules.c.id)
    rows = connection.execute(query) if kernels is None else rows_in(connection, query, schema.rules.c.kernel, kernels)
    return [codec.rule_of(row) for row in rows]
