"""A study's progress, rebuilt from its stored trials. Nothing else is kept, so any run can resume any other."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from fusetune.stats.chronology import oldest_first
from fusetune_core.records import NOISY, Round, Trial
from fusetune_core.types import AUTOTUNE, Config

SECOND_CHANCE = ("timeout", "crash")  # these may be the machine's fault, so one is tried again
FINALISTS = 3
_MOST_DOUBTFUL, _DOUBTFUL_SECONDS = 20, 0.01  # extra finalists: how many, and the time of one call of them all


def _noisy(trial: Trial) -> bool:
    return bool(trial.notes.get(NOISY))


def _estimate(trial: Trial) -> float:
    """Waiting only adds time, so a noisy trial's fastest sample is the nearest to the truth."""
    return min(trial.samples) if _noisy(trial) else statistics.median(trial.samples)


def _doubtful(timed: list[Trial]) -> list[Trial]:
    """Returns the trials within the noise of the best, as many as are cheap to time again.

    Other load can outlast a whole trial, and only a round is fair then. On a quiet device there are few.
    """
    ranked = sorted(timed, key=lambda trial: min(trial.samples))[:_MOST_DOUBTFUL]
    noise = max((max(trial.samples) / min(trial.samples) for trial in ranked), default=1)
    costs = itertools.accumulate(min(trial.samples) for trial in ranked)
    return [
        trial
        for trial, cost in zip(ranked, costs, strict=True)
        if cost <= _DOUBTFUL_SECONDS and min(trial.samples) <= noise * min(ranked[0].samples)
    ]


class StudyState:
    def __init__(self, trials: Iterable[Trial] = (), rounds: Iterable[Round] = ()) -> None:
        self.searched: dict[Config, Trial] = {}  # each config's last trial outside a round, in the order first tried
        self.rounds: list[Round] = []  # oldest first
        self._quiet_round: Round | None = None
        self._run_id = ""  # of the last timed trial
        self._statuses: dict[Config, list[str]] = defaultdict(list)
        for trial in sorted(trials, key=lambda trial: trial.created):
            self.add(trial)
        for round_ in oldest_first(rounds):
            self.add(round_)

    @property
    def last_round(self) -> Round | None:
        return self.rounds[-1] if self.rounds else None

    def add(self, record: Trial | Round) -> None:
        if isinstance(record, Round):
            self.rounds.append(record)
            self._quiet_round = self._quiet_round if record.noise else record
        else:
            self._add_trial(record)
        for trial in record.trials if isinstance(record, Round) else [record]:
            self._statuses[trial.config].append(trial.status)

    def _add_trial(self, trial: Trial) -> None:
        """A run that starts with a quiet trial forgets the noisy ones before it, and so searches again."""
        if trial.samples:
            if trial.run_id != self._run_id and not _noisy(trial):
                self.searched = {config: each for config, each in self.searched.items() if not _noisy(each)}
            self._run_id = trial.run_id
        held = self.searched.get(trial.config)
        if not (_noisy(trial) and held and held.samples and not _noisy(held)):
            self.searched[trial.config] = trial

    def disturbed(self, barred: Collection[Config]) -> list[Config]:
        """The configs that have only a noisy time, fastest first."""
        usable = (trial for config, trial in self.searched.items() if config not in barred and not self.fault(config))
        return [trial.config for trial in sorted(filter(_noisy, usable), key=_estimate)]

    def fault(self, config: Config) -> str | None:
        """Returns the status that rules a config out for good, or None."""
        bad = [status for status in self._statuses.get(config, ()) if status != "ok"]
        lasting = [status for status in bad if status not in SECOND_CHANCE]
        return lasting[0] if lasting else bad[-1] if len(bad) > 1 else None

    def faults(self) -> dict[str, int]:
        return dict(Counter(filter(None, map(self.fault, self._statuses))))

    def retries(self) -> list[Config]:
        return [config for config, trial in self.searched.items() if not trial.samples and not self.fault(config)]

    def seconds(self, config: Config) -> float | None:
        trial = self.searched[config]
        return _estimate(trial) if trial.samples and not self.fault(config) else None

    def best(self, barred: Collection[Config]) -> float | None:
        return min(filter(None, (self.seconds(each) for each in self.searched if each not in barred)), default=None)

    def finalists(self, barred: Collection[Config]) -> list[Config]:
        """Returns the best configs by median and by fastest sample, since noise can spoil the true winner's median."""
        timed = [trial for config, trial in self.searched.items() if config not in barred and self.seconds(config)]
        by_median = sorted(timed, key=_estimate)[:FINALISTS]
        by_fastest = sorted(timed, key=lambda trial: min(trial.samples))[: FINALISTS - 1]
        return list(dict.fromkeys(trial.config for trial in by_median + by_fastest + _doubtful(timed)))

    def compared(self, configs: Iterable[Config], runs: Collection[str] = ()) -> bool:
        """Whether the last quiet round timed all of these. A noisy one will do only for the `runs` of its own sweep."""
        wanted, last = set(configs), self.last_round
        rounds = (self._quiet_round, last if last and last.run_id in runs else None)
        return any(wanted <= _timed_in(round_) for round_ in rounds)


def _timed_in(round_: Round | None) -> set[Config]:
    timed = {trial.config for trial in (round_.trials if round_ and not round_.pruned else ()) if trial.samples}
    return timed | {Config(AUTOTUNE)} if round_ and round_.tritons_choice else timed
