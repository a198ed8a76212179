"""Sorts a sweep's problems by what the database still lacks, without starting a task for any."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fusetune.plan import Job
from fusetune.store import Store, StudyRow
from fusetune.store.tallies import Tally, tallies
from fusetune.sweep.outcomes import Outcome, Settings, State
from fusetune.sweep.tuning import COUNTABLE, searched_spaces
from fusetune.sweep.workers import AnyWorker
from fusetune_core.errors import FusetuneError
from fusetune_core.records import Study
from fusetune_kernels.kernel import Kernel

_ASKED = 3  # problems from which to learn a kernel's environment; one may fail to set up


@dataclass
class Backlog:
    """Each list is in running order. The sorting is an estimate, so finished jobs get a task too if there is time."""

    undecided: list[Job] = field(default_factory=list)
    unfinished: list[Job] = field(default_factory=list)  # they have a winner
    finished: list[Job] = field(default_factory=list)
    outcomes: dict[Job, Outcome] = field(default_factory=dict)  # what to report of those that have a winner


def backlog(
    jobs: Sequence[Job], kernels: Mapping[str, Kernel], worker: AnyWorker, store: Store, settings: Settings
) -> Backlog:
    rows = _stored(jobs, worker, store)
    counts = tallies(store, [row.id for row in rows.values()])
    result, places, hopeless = Backlog(), dict[Job, tuple[int, float]](), list[Job]()
    for job in jobs:
        row = rows.get(job)
        tally = counts.get(row.id, Tally()) if row else Tally()
        if row is None or row.decision is None:
            (hopeless if row and row.failures >= tally.searched > 0 else result.undecided).append(job)
            continue
        if tally.searched < settings.trials_for(job) and _more_to_try(kernels[job.reference], row.study, tally):
            places[job] = 0, float(tally.searched)
        elif tally.noisy or row.decision.noise:  # the oldest first, so that short runs take turns
            places[job] = 1, tally.last_round
        elif tally.last_trial > tally.last_round:  # it may lack its closing round
            places[job] = 2, -tally.last_trial
        else:
            result.finished.append(job)
        state: State = "partial" if job in places else "tuned"
        study, decision = row.study, row.decision
        result.outcomes[job] = Outcome(job.problem, worker.device, state, "", study, decision, noise=decision.noise)
    result.undecided += hopeless
    result.unfinished = sorted(places, key=places.__getitem__)
    return result


def _stored(jobs: Sequence[Job], worker: AnyWorker, store: Store) -> dict[Job, StudyRow]:
    """Each job's study in the worker's environment, which on a cluster need not be this process's."""
    catalog, device, found = store.catalog(), worker.device, {}
    for reference in dict.fromkeys(job.reference for job in jobs):
        own = (job for job in jobs if job.reference == reference)
        pairs = [(job, row) for job in own for row in catalog.of_problem(job.problem) if row.study.device == device]
        for job, _ in pairs[:_ASKED]:
            with contextlib.suppress(FusetuneError):  # a task will meet the same error, and report it
                environment = worker.study(reference, job.problem).environment
                found.update({job: row for job, row in pairs if row.study.environment == environment})
                break
    return found


def _more_to_try(kernel: Kernel, study: Study, tally: Tally) -> bool:
    spaces = searched_spaces(kernel.spaces(study.problem, study.device)).values()
    if sum(space.grid_size for space in spaces) > COUNTABLE:
        return True
    return next(itertools.islice(itertools.chain(*spaces), tally.searched, None), None) is not None
