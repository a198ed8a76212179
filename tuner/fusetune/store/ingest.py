"""The one way that records get into a database. Neither repeating a batch nor reordering batches matters."""

import json
from collections import Counter
from typing import Any

from sqlalchemy import Connection, Table, bindparam, insert, select, update

from fusetune.stats.chronology import SKEW_SECONDS, discounted, followed
from fusetune.stats.verdict import REJECTED
from fusetune.store import ceilings, codec, comparisons, queries, runs, schema
from fusetune.store.database import insert_missing, rows_in
from fusetune.store.decisions import redecide
from fusetune.store.summaries import Dates, studies_of_runs, summarise
from fusetune.store.types import Added, Batch, Findings, Progress, study_id
from fusetune_core.errors import InputError
from fusetune_core.records import Comparison, Trial
from fusetune_core.types import canonical

Values = dict[str, Any]

_RUN_SUMMARY = ("seq", "trials", "active", *Progress._fields)
_STUDY_SUMMARY = ("seq", "seen", "revision", "statuses", "updated")


class _Rows:
    """Rows of one table that are being read, added and changed in memory, and are then written together."""

    def __init__(self, connection: Connection, table: Table, ids: set[str], summary: tuple[str, ...]) -> None:
        self._connection, self._table, self._summary = connection, table, summary
        self.rows = {row.id: row._asdict() for row in rows_in(connection, select(table), table.c.id, ids)}
        self._before = {id_: dict(row) for id_, row in self.rows.items()}

    def write(self) -> list[Values]:
        """Returns the rows that were new."""
        new = [row for id_, row in self.rows.items() if id_ not in self._before]
        changed = [self.rows[id_] for id_, before in self._before.items() if self.rows[id_] != before]
        _insert(self._connection, self._table, new)
        if changed:
            values = [{"key": row["id"], **{name: row[name] for name in self._summary}} for row in changed]
            self._connection.execute(update(self._table).where(self._table.c.id == bindparam("key")), values)
        return new


class _Ingest:
    def __init__(self, connection: Connection, batch: Batch, now: float, asker: str) -> None:
        self.now, self.horizon, self.asker = now, now + SKEW_SECONDS, asker
        rounds = [round_ for each in batch.findings for round_ in each.rounds]
        trials = [trial for holder in (*batch.findings, *rounds) for trial in holder.trials]  # type: ignore[attr-defined]
        run_ids = {
            *(run.id for run in batch.runs),
            *batch.progress,
            *batch.endings,
            *(each.run_id for each in batch.comparisons),
        }
        run_ids |= {trial.run_id for trial in trials} | {round_.run_id for round_ in rounds}
        most = len(batch.runs) + len(batch.progress) + len(batch.findings) + len(trials) + len(batch.builds) + 1
        taken = queries.take_numbers(connection, most + len(batch.comparisons))
        self.numbers, self.revision = iter(taken), taken[-1]
        self.runs = _Rows(connection, schema.runs, run_ids, _RUN_SUMMARY)
        self.studies = _Rows(connection, schema.studies, {study_id(f.study) for f in batch.findings}, _STUDY_SUMMARY)
        self.known_trials = _stored(connection, schema.trials, {trial.id for trial in trials})
        self.known_rounds = _stored(connection, schema.rounds, {round_.id for round_ in rounds})
        self.known_comparisons = _stored(connection, schema.comparisons, {each.id for each in batch.comparisons})
        rules = queries.active_rules(connection, {each.study.problem.kernel for each in batch.findings})
        self.pinned = {(rule.problem, rule.device) for rule in rules if rule.kind == "pin"}
        self.documents: dict[str, str] = {}
        self.trials: list[Values] = []
        self.rounds: list[Values] = []
        self.comparisons: list[Values] = []
        self.sightings: set[tuple[str, str, float]] = set()
        self.undecided: set[str] = set()
        self.misdated = set(batch.misdated) & {each.id for each in (*batch.runs, *rounds)}  # type: ignore[attr-defined]
        self.unlinked: set[str] = set()  # studies with a new round whose node knew of no other

    def run(self, id_: str) -> Values:
        if id_ not in self.runs.rows:
            raise InputError(f"the run {id_!r:.80} is neither in the batch nor in the database")
        return self.runs.rows[id_]

    def add_runs(self, batch: Batch) -> None:
        for run in batch.runs:
            if run.id not in self.runs.rows:
                own = {"seq": next(self.numbers), "active": min(run.started, self.now)}
                self.runs.rows[run.id] = codec.run_values(run) | own
                if run.started > self.horizon:
                    self.misdated.add(run.id)
        for id_ in batch.endings:
            self.run(id_)
        for id_, progress in batch.progress.items():
            row = self.run(id_)
            if progress > Progress(*(row[name] for name in Progress._fields)):
                row.update(progress._asdict(), seq=next(self.numbers))
                self.heard(row, progress.reported)

    def heard(self, run: Values, date: float, trials: int = 0) -> None:
        run.update(trials=run["trials"] + trials, active=max(run["active"], min(date, self.now)))

    def add_findings(self, findings: Findings, dates: Dates) -> None:
        id_, study = study_id(findings.study), findings.study
        new = id_ not in self.studies.rows
        if new:
            self.studies.rows[id_] = codec.study_values(study, self.documents)
        row = self.studies.rows[id_]
        added = [trial for trial in findings.trials if self.add_trial(trial, id_, None)]
        for round_ in findings.rounds:
            if round_.id in self.known_rounds or not round_.trials:
                continue
            if not all(self.add_trial(trial, id_, round_.id) for trial in round_.trials):
                raise InputError(f"the round {round_.id} has a trial whose id is already used outside it")
            head = {"id": round_.id, "study_id": id_, "run_id": self.run(round_.run_id)["id"]}
            incumbent = round_.incumbent.key if round_.incumbent else None
            self.rounds.append({**head, "incumbent": incumbent, "created": round_.created})
            self.known_rounds.add(round_.id)
            self.undecided.add(id_)
            if round_.created > self.horizon:
                self.misdated.add(round_.id)
            elif not followed(round_.trials[0].notes):
                self.unlinked.add(id_)
            added += round_.trials
        faulty = any(trial.status in REJECTED or trial.repeatable is False for trial in added)
        if (faulty and row.get("round_id")) or (added and (study.problem, study.device) in self.pinned):
            self.undecided.add(id_)
        sighted = {(trial.run_id, self.run(trial.run_id)["started"]) for trial in added}
        if findings.seen:
            believed = self.asker or findings.seen <= self.horizon
            sighted.add((self.asker, findings.seen if believed else discounted(findings.seen)))
        self.sightings.update((id_, *each) for each in sighted)
        seen = max((dates.worth(*each) for each in sighted), default=0.0 if new else row["seen"])
        if new or seen > row["seen"]:
            row.update(seen=seen, seq=next(self.numbers), revision=self.revision)
        if added:
            statuses = Counter(json.loads(row["statuses"])) + Counter(trial.status for trial in added)
            updated = max(row["updated"], *(trial.created for trial in added))
            row.update(statuses=canonical(statuses), updated=updated, revision=self.revision)

    def add_trial(self, trial: Trial, study: str, round_id: str | None) -> bool:
        if trial.id in self.known_trials:
            return False
        self.known_trials.add(trial.id)
        self.heard(self.run(trial.run_id), trial.created, 1)
        self.trials.append({**codec.trial_values(trial, study, round_id), "seq": next(self.numbers)})
        return True

    def add_comparison(self, comparison: Comparison) -> None:
        if comparison.id not in self.known_comparisons:
            self.known_comparisons.add(comparison.id)
            run = self.run(comparison.run_id)
            self.heard(run, comparison.created, len(comparison.trials))
            own = {"seq": next(self.numbers), "created": min(comparison.created, self.now)}
            self.comparisons.append(comparisons.values_of(comparison, run["device"]) | own)

    def settle(self, connection: Connection, new_runs: list[Values], dates: Dates) -> None:
        """Flags what cannot be believed among the rows just written, and decides again what they can have changed."""
        c = schema.rounds.c
        future = select(c.id).where(c.created > self.horizon)  # stored while this machine's own clock was ahead
        self.misdated.update(row.id for row in rows_in(connection, future, c.study_id, self.unlinked))
        flagged = self.misdated - queries.misdated_among(connection, self.misdated)
        insert_missing(connection, schema.misdated, [{"id": id_} for id_ in sorted(flagged)])
        self.undecided.update(row[0] for row in rows_in(connection, select(c.study_id), c.id, flagged))

        ceilings.flag_trials(connection, self.trials, self.studies.rows)
        self.undecided |= ceilings.revise(connection, {run["device"] for run in new_runs})

        doubtful = (flagged & self.runs.rows.keys()) | ({run["id"] for run in new_runs} & dates.retracted)
        void = {id_ for id_, *sighting in self.sightings if dates.worth(*sighting) == schema.WITHDRAWN}  # type: ignore[arg-type]
        summarise(connection, void | studies_of_runs(connection, doubtful), self.revision)
        if self.undecided:
            redecide(connection, self.undecided, queries.active_rules(connection), self.revision)


def ingest(connection: Connection, batch: Batch, now: float, asker: str = "") -> Added:
    """`asker` is the run that the findings' `seen` comes from, where that is known."""
    work, dates = _Ingest(connection, batch, now, asker), Dates(connection)
    work.add_runs(batch)
    for findings in batch.findings:
        work.add_findings(findings, dates)
    for comparison in batch.comparisons:
        work.add_comparison(comparison)
    missing = work.documents.keys() - _stored(connection, schema.documents, set(work.documents))
    _insert(connection, schema.documents, [{"id": id_, "body": work.documents[id_]} for id_ in sorted(missing)])
    new_runs, new_studies = work.runs.write(), work.studies.write()
    runs.add_details(connection, batch)
    columns = schema.sightings.c.keys()
    insert_missing(connection, schema.sightings, [dict(zip(columns, each, strict=True)) for each in work.sightings])
    _insert(connection, schema.rounds, work.rounds)
    _insert(connection, schema.trials, work.trials)
    _insert(connection, schema.comparisons, work.comparisons)
    work.settle(connection, new_runs, dates)
    builds = {row["id"]: row for row in map(codec.build_values, batch.builds)}
    known = _stored(connection, schema.builds, set(builds))
    built = [{**row, "seq": next(work.numbers)} for id_, row in builds.items() if id_ not in known]
    _insert(connection, schema.builds, built)
    trials = len(work.trials) + sum(row["trials"] for row in work.comparisons)
    return Added(len(new_runs), len(new_studies), trials, len(work.rounds), batch.trial_count - trials, len(built))


def _stored(connection: Connection, table: Table, ids: set[str]) -> set[str]:
    return {row[0] for row in rows_in(connection, select(table.c.id), table.c.id, ids)}


def _insert(connection: Connection, table: Table, rows: list[Values]) -> None:
    if rows:
        connection.execute(insert(table), rows)
