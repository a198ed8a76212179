"""Keeps each study's stored decision equal to what its rounds, its faults and the rules give."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from sqlalchemy import Connection, bindparam, select, update

from fusetune.stats.verdict import REJECTED, judge, last_deciding
from fusetune.store import codec, queries
from fusetune.store.database import chunks, rows_in
from fusetune.store.schema import studies, trials
from fusetune.store.types import Rule
from fusetune_core.records import IMPLAUSIBLE, NOISY, Round, Trial
from fusetune_core.types import Config


def redecide(connection: Connection, ids: Collection[str], rules: Sequence[Rule], revision: int) -> None:
    for chunk in chunks(sorted(ids)):
        contenders = _contenders(connection, chunk)
        rejected, unrepeatable = _faults(connection, chunk)
        changes = []
        for row in rows_in(connection, select(studies), studies.c.id, chunk):
            problem, device = codec.problem_of(row.problem), codec.device_of(row.device)
            binding = [rule for rule in rules if rule.covers(problem, device)]
            pins = [rule.config for rule in binding if rule.kind == "pin"]
            excluded = rejected[row.id] | {rule.config for rule in binding if rule.kind == "ban"}
            round_ = last_deciding(contenders[row.id], excluded)
            decision = judge(
                round_,
                codec.config_of(row.default_config),
                excluded=excluded,
                unrepeatable=unrepeatable[row.id],
                pin=newest_ok_trial(connection, row.id, pins[-1]) if pins else None,
            )
            text, round_id = codec.decision_text(decision), round_.id if round_ else None
            if (text, round_id) != (row.decision, row.round_id):
                changes.append({"key": row.id, "decision": text, "round_id": round_id, "revision": revision})
        if changes:
            connection.execute(update(studies).where(studies.c.id == bindparam("key")), changes)


def _contenders(connection: Connection, ids: Sequence[str]) -> dict[str, list[Round]]:
    """By study, the rounds that can decide, the older first: the newest one and the newest quiet one."""
    flags = queries.flags_of(connection, ids)
    heads = queries.round_heads(connection, ids, flags)
    newest = {(head.study_id, head.id in flags.noisy): head.id for head in heads}
    heads = [head for head in heads if newest[head.study_id, head.id in flags.noisy] == head.id]
    found = defaultdict(list)
    for head, round_ in zip(heads, queries.rounds_of(connection, heads, flags), strict=True):
        found[head.study_id].append(round_)
    return found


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
