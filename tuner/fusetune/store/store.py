"""The store's public interface."""

import os
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Self

from sqlalchemy import func, select

from fusetune.stats.verdict import REJECTED, Decision
from fusetune.store import codec, queries, runs, schema
from fusetune.store.benchmarks import Benchmarks
from fusetune.store.catalog import Catalog
from fusetune.store.database import Database, chunks, rows_in
from fusetune.store.history import History
from fusetune.store.ingest import ingest
from fusetune.store.outbox import Outbox
from fusetune.store.recordings import Recordings
from fusetune.store.releases import Releases
from fusetune.store.retractions import Retractions
from fusetune.store.rules import Rules
from fusetune.store.sign_ins import SignIns
from fusetune.store.summaries import sighting_date
from fusetune.store.tokens import Tokens
from fusetune.store.types import (
    ENDINGS,
    Added,
    Batch,
    Build,
    Findings,
    Page,
    Progress,
    RunRow,
    TrialRow,
    check_page,
    study_id,
)
from fusetune.store.upgrading import catch_up
from fusetune_core.errors import unknown
from fusetune_core.records import STATUSES, Round, Run, Study, Trial
from fusetune_core.types import Config, Device, Environment, Problem

Times = dict[Config, float | None]


def open_store(
    path_or_url: str | os.PathLike[str], *, write: bool = False, create: bool = False, wal: bool = True
) -> "Store":
    """Opens a SQLite file or a Postgres database. `create` implies `write`.

    `wal=False` keeps a SQLite database in one file even after a kill, as a shard that will be copied needs. A
    write-ahead log is never used on a network filesystem.
    """
    return Store(Database(path_or_url, write=write or create, create=create, wal=wal, upgraded=catch_up))


class Store:
    """Safe to share between threads. Every write is idempotent, and is committed before it returns."""

    def __init__(self, database: Database) -> None:
        self._database, self.name = database, database.name
        self.rules, self.releases = Rules(database), Releases(database)
        self.tokens, self.outbox = Tokens(database), Outbox(database)
        self.benchmarks, self.recordings = Benchmarks(database), Recordings(database)
        self.sign_ins, self.retractions = SignIns(database), Retractions(database)
        self.clock_error = 0.0  # seconds by which this machine's clock is known to be ahead
        self._catalog, self._refreshing = Catalog(), threading.Lock()
        self._histories: dict[str, History] = {}
        self._quiet_runs: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def ingest(self, batch: Batch) -> Added:
        """Stores all of a batch, or none of it."""
        with self._database.write() as connection:
            return ingest(connection, batch, self.now())

    def now(self) -> float:
        return time.time() - self.clock_error

    def add_run(self, run: Run) -> None:
        self.ingest(Batch([run]))

    def add_study(self, run_id: str, *studies: Study) -> None:
        """Records that a run asked for these studies, which makes their environment the newest."""
        with self._database.write() as connection:
            run = runs.find(connection, run_id).run
            findings = [Findings(study, seen=sighting_date(connection, study, run.started)) for study in studies]
            ingest(connection, Batch(findings=findings), self.now(), run.id)

    def add_trial(self, study: Study, trial: Trial) -> None:
        self.ingest(Batch(findings=[Findings(study, trials=[trial])]))

    def add_round(self, study: Study, round_: Round) -> None:
        """Stores a round with its trials, which must not be added on their own as well."""
        self.ingest(Batch(findings=[Findings(study, rounds=[round_])]))

    def set_progress(self, run_id: str, *, planned: int, done: int, finished: bool = False, ending: str = "") -> None:
        """`ending` says how a run that is over ended: finished, interrupted, out of budget or failed."""
        if ending and ending not in ENDINGS:
            raise unknown("ending", ending, ENDINGS)
        reported = max(self.now(), self.run(run_id).progress.reported + 1e-6)  # clocks can step back
        progress = Progress(reported, planned, done, finished or bool(ending))
        self.ingest(Batch(progress={run_id: progress}, endings={run_id: ending} if ending else {}))

    def add_builds(self, builds: Iterable[Build]) -> None:
        self.ingest(Batch(builds=list(builds)))

    def builds(self, problem: Problem, arch: str, environment: Environment) -> list[Build]:
        c = schema.builds.c
        query = select(c.body).where(c.target == codec.build_target(problem, arch, environment)).order_by(c.seq)
        with self._database.read() as connection:
            return [codec.build_of(body) for body in connection.scalars(query)]

    def ping(self) -> None:
        """Raises StoreError unless the database answers."""
        self.revision()

    def revision(self) -> int:
        """A number that rises whenever results, progress or rules change."""
        with self._database.read() as connection:
            return queries.last_number(connection)

    def catalog(self) -> Catalog:
        """Every study with its decision, as of now."""
        with self._refreshing, self._database.read() as connection:
            self._catalog = self._catalog.refreshed(connection)
            return self._catalog

    def decision(self, study: Study | str) -> Decision | None:
        query = select(schema.studies.c.decision).where(schema.studies.c.id == study_id(study))
        with self._database.read() as connection:
            return codec.decision_of(connection.scalar(query))

    def trials(self, study: Study | str) -> list[Trial]:
        """A study's trials outside rounds, oldest first."""
        return [row.trial for row in self.trial_rows([study_id(study)]) if row.round_id is None]

    def rounds(self, study: Study | str) -> list[Round]:
        """Oldest first. The last quiet one decides, or the last of all if none is quiet."""
        with self._database.read() as connection:
            flags = queries.flags_of(connection, [id_ := study_id(study)])
            return queries.rounds_of(connection, queries.round_heads(connection, [id_], flags)[id_], flags)

    def trial_rows(self, study_ids: Sequence[str]) -> Iterator[TrialRow]:
        """Every trial of these studies, in rounds or not: study by study, oldest first, and read a few at a time."""
        trials = schema.trials
        for chunk in chunks(study_ids, 50):
            place = {id_: index for index, id_ in enumerate(chunk)}
            with self._database.read() as connection:
                flags, live = queries.flags_of(connection, chunk), queries.live(connection, trials.c.run_id)
                stored = rows_in(connection, select(trials).where(live), trials.c.study_id, chunk)
                found = [codec.trial_row(row, flags) for row in stored]
            yield from sorted(found, key=lambda row: (place[row.study_id], row.trial.created))

    def trial_page(self, study: Study | str, *, status: str = "", offset: int = 0, limit: int = 100) -> Page[TrialRow]:
        check_page(offset, limit)
        trials = schema.trials
        where = [trials.c.study_id == study_id(study)]
        if status:
            if status not in STATUSES:
                raise unknown("status", status, STATUSES)
            where.append(trials.c.status == status)
        with self._database.read() as connection:
            where.append(queries.live(connection, trials.c.run_id))
            query = select(trials).where(*where).order_by(trials.c.created, trials.c.seq).offset(offset).limit(limit)
            flags = queries.flags_of(connection, [study_id(study)])
            found = [codec.trial_row(row, flags) for row in connection.execute(query)]
            return Page(found, connection.scalar(select(func.count()).where(*where)) or 0, offset, limit)

    def times(self, study_ids: Iterable[str], *, quiet_only: bool = False) -> dict[str, Times]:
        """By study, each config's median seconds over its ok trials; None if it has none, or was ever wrong.

        Noisy trials count only for a config with no quiet time. `quiet_only` leaves such a config out. Implausible
        times never count.
        """
        c = schema.trials.c
        query = select(c.id, c.study_id, c.config, c.status, c.median, c.notes)
        result: dict[str, Times] = {}
        for chunk in chunks(list(study_ids)):
            medians: dict[tuple[str, str], list[float]] = defaultdict(list)
            noisy: dict[tuple[str, str], list[float]] = defaultdict(list)
            rejected = set()
            with self._database.read() as connection:
                implausible = {row.trial_id for row in queries.implausible_in(connection, chunk)}
                stored = rows_in(connection, query.where(queries.live(connection, c.run_id)), c.study_id, chunk)
                for _, study, config, status, median, notes in (row for row in stored if row[0] not in implausible):
                    found = medians[study, config]
                    if median:
                        (noisy[study, config] if queries.noise_in(notes) else found).append(median)
                    if status in REJECTED:
                        rejected.add((study, config))
            result.update({id_: {} for id_ in chunk})
            for (study, config), found in sorted(medians.items()):
                if not found and (study, config) in noisy and (study, config) not in rejected:
                    if quiet_only:
                        continue
                    found = noisy[study, config]
                usable = found and (study, config) not in rejected
                result[study][codec.config_of(config)] = statistics.median(found) if usable else None
        return result

    def history(self, kernel: str, *, near: Problem | None = None, limit: int = 32) -> list[tuple[Study, Times]]:
        """A kernel's measured studies, on any device and in any environment: all, or the `limit` most like `near`."""
        with self._refreshing, self._database.read() as connection:
            self._histories[kernel] = self._histories.get(kernel, History(kernel)).refreshed(connection)
            ids = self._histories[kernel].choose(near, limit)
            rows = list(rows_in(connection, select(schema.studies), schema.studies.c.id, ids))
            studies = dict(zip((row.id for row in rows), queries.studies_of(connection, rows), strict=True))
        return [(studies[id_], times) for id_, times in self.times(ids).items()]

    def run(self, run_id: str) -> RunRow:
        """The start of an id will do, if only one run has it."""
        with self._database.read() as connection:
            return runs.find(connection, run_id)

    def runs(self, *, device: str = "", running: bool = False, offset: int = 0, limit: int = 100) -> Page[RunRow]:
        """Newest first. `device` is an id or part of a name."""
        check_page(offset, limit)
        with self._database.read() as connection:
            return runs.page(connection, device, running, offset, limit)

    def run_states(self) -> dict[str, int]:
        """How many runs are in each state."""
        with self._database.read() as connection:
            return runs.states(connection)

    def peaks(self, device: Device) -> tuple[float | None, dict[str, float]]:
        """The best copy (bytes a second) and matrix products (FLOP/s by dtype) that any run measured on a device.

        A run whose every round was noisy is left out.
        """
        query = select(schema.runs).where(schema.runs.c.device == device.key)
        with self._database.read() as connection:
            stored = connection.execute(query.where(queries.live(connection, schema.runs.c.id)))
            found = [codec.run_row(row).run for row in stored]

            @cache
            def counts(run_id: str) -> bool:
                if quiet := run_id in self._quiet_runs or queries.has_quiet_round(connection, run_id):
                    self._quiet_runs.add(run_id)
                return quiet is not False

            def best(peaks: dict[str, float | None]) -> float | None:
                ranked = sorted(((peak, id_) for id_, peak in peaks.items() if peak), reverse=True)
                return next((peak for peak, id_ in ranked if counts(id_)), None)

            dtypes = sorted({dtype for run in found for dtype in run.peak_flops})
            flops = {d: peak for d in dtypes if (peak := best({run.id: run.peak_flops.get(d) for run in found}))}
            return best({run.id: run.peak_bytes_per_s for run in found}), flops
