"""Keeps each study's stored decision equal to what its rounds, its faults and the rules give."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from fusetune.stats.verdict import REJECTED, judge, last_deciding
from fusetune.store import codec, queries
from fusetune.store.database import chunks, rows_in
from fusetune.store.schema import studies, trials, verdicts
from fusetune.store.types import Rule, digest
from fusetune_core.records import IMPLAUSIBLE, NOISY, Trial
from fusetune_core.types import Config

_Decided = tuple[str | None, str | None]  # the text of a decision, and its round


class _Case(NamedTuple):
    """All that decides a study. `heads` are the newest round and the newest quiet one, the older first."""

    heads: Sequence[Any]
    default: Config
    excluded: Collection[Config]
    unrepeatable: Collection[Config]
    pin: Trial | None
    quiet: bool  # whether the newest round is

    def memo_key(self) -> tuple[str, str] | None:
        """The round and the hash of the rest, where it is known without reading trials which round decides."""
        if self.pin or not self.quiet:
            return None
        rest = (sorted(config.key for config in each) for each in (self.excluded, self.unrepeatable))
        return self.heads[-1].id, digest(repr([self.default.key, *rest]), 16)


def redecide(connection: Connection, ids: Collection[str], rules: Sequence[Rule], revision: int) -> list[str]:
    """Returns the studies whose winner changed."""
    replaced = []
    columns = (studies.c[name] for name in ("id", "problem", "device", "default_config", "decision", "round_id"))
    query = select(*columns)
    for chunk in chunks(sorted(ids)):
        rows, flags = list(rows_in(connection, query, studies.c.id, chunk)), queries.flags_of(connection, chunk)
        decided, changes = _decide(connection, _cases(connection, rows, rules, flags), flags), []
        for row in rows:
            text, round_id = decided.get(row.id, (None, None))
            if (text, round_id) != (row.decision, row.round_id):
                changes.append({"key": row.id, "decision": text, "round_id": round_id, "revision": revision})
                replaced += [row.id] * (codec.winner_of(text) != codec.winner_of(row.decision))
        if changes:
            connection.execute(update(studies).where(studies.c.id == bindparam("key")), changes)
    return replaced


def _cases(connection: Connection, rows: Sequence[Any], rules: Sequence[Rule], flags: codec.Flags) -> dict[str, _Case]:
    """By study, for those with a round or a pin."""
    heads = queries.round_heads(connection, [row.id for row in rows], flags)
    pinned = {rule.problem.key for rule in rules if rule.kind == "pin" and rule.problem}
    rows = [row for row in rows if heads[row.id] or row.problem in pinned]
    (rejected, unrepeatable), cases = _faults(connection, [row.id for row in rows]), {}
    for row in rows:
        problem, device = codec.problem_of(row.problem), codec.device_of(row.device)
        binding = [rule for rule in rules if rule.covers(problem, device)]
        pins = [rule.config for rule in binding if rule.kind == "pin"]
        newest = {head.id in flags.noisy: head.id for head in heads[row.id]}
        own = [head for head in heads[row.id] if head.id in newest.values()]
        cases[row.id] = _Case(
            own,
            codec.config_of(row.default_config),
            rejected[row.id] | {rule.config for rule in binding if rule.kind == "ban"},
            unrepeatable[row.id],
            newest_ok_trial(connection, row.id, pins[-1]) if pins else None,
            bool(own) and own[-1].id not in flags.noisy,
        )
    return cases


def _decide(connection: Connection, cases: Mapping[str, _Case], flags: codec.Flags) -> dict[str, _Decided]:
    """By study. Each round's decision is kept, so that a retraction need not judge it again."""
    keys = {id_: key for id_, case in cases.items() if (key := case.memo_key())}
    stored = rows_in(connection, select(verdicts), verdicts.c.round_id, {round_id for round_id, _ in keys.values()})
    known = {(round_id, inputs): text for round_id, inputs, text in stored}
    decided: dict[str, _Decided] = {id_: (known[key], key[0]) for id_, key in keys.items() if key in known}
    heads = [head for id_, case in cases.items() if id_ not in decided for head in case.heads]
    rounds, new = {each.id: each for each in queries.rounds_of(connection, heads, flags)}, []
    for id_ in cases.keys() - decided.keys():
        own, default, excluded, unrepeatable, pin, _ = cases[id_]
        round_ = last_deciding([rounds[head.id] for head in own], excluded)
        text = codec.decision_text(judge(round_, default, excluded=excluded, unrepeatable=unrepeatable, pin=pin))
        decided[id_] = text, round_.id if round_ else None
        if id_ in keys:
            new.append({"round_id": keys[id_][0], "inputs": keys[id_][1], "decision": text})
    if new:
        forget(connection, [row["round_id"] for row in new])
        connection.execute(insert(verdicts), new)
    return decided


def forget(connection: Connection, round_ids: Sequence[Any]) -> None:
    """Drops what was kept of these rounds' decisions."""
    for chunk in chunks(round_ids):
        connection.execute(delete(verdicts).where(verdicts.c.round_id.in_(chunk)))


def _faults(connection: Connection, ids: Sequence[str]) -> tuple[dict[str, set[Config]], dict[str, set[Config]]]:
    """By study: the configs that may never win, and those whose runs differed where that is allowed."""
    rejected: dict[str, set[Config]] = defaultdict(set)
    unrepeatable: dict[str, set[Config]] = defaultdict(set)
    faulty = trials.c.status.in_(REJECTED) | trials.c.repeatable.is_(False)
    query = select(trials.c.study_id, trials.c.config, trials.c.status).where(faulty)
    query = query.where(queries.live(connection, trials.c.run_id))
    for study, config, status in rows_in(connection, query, trials.c.study_id, ids):
        (rejected if status in REJECTED else unrepeatable)[study].add(codec.config_of(config))
    return rejected, unrepeatable


def newest_ok_trial(connection: Connection, study: str, config: Config) -> Trial | None:
    """The newest quiet one, if there is one. A trial of a noisy round is given with that round's cause."""
    query = select(trials).where(trials.c.study_id == study, trials.c.config == config.key, trials.c.status == "ok")
    query, flags = query.where(queries.live(connection, trials.c.run_id)), queries.flags_of(connection, [study])
    stored = (codec.trial_row(row, flags) for row in connection.execute(query))
    found = [row for row in stored if IMPLAUSIBLE not in row.trial.notes]
    best = max(found, key=lambda row: (not row.noise, row.trial.created, row.trial.id), default=None)
    if best is None:
        return None
    return replace(best.trial, notes={**best.trial.notes, NOISY: best.noise}) if best.noise else best.trial
