"""Explains how a problem's config was chosen."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fusetune.select.export import build_entries
from fusetune.select.nearest import nearest_entry
from fusetune.stats.statistics import Interval, median_interval
from fusetune.stats.verdict import REJECTED, Comparisons, deciding_round
from fusetune_core.lookup import distance_to
from fusetune_core.records import Study
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config

if TYPE_CHECKING:
    from fusetune.store import Catalog, Rule, Store, StudyRow, TrialRow


@dataclass(frozen=True)
class Candidate:
    """One config that was tried.

    `verdict` is `winner`, `tie`, `slower`, or `faster` (than a pin) for a config of the deciding round, and `searched`
    for one timed only outside it, whose time is not comparable. Else it is `banned`, or the status that it failed with.
    """

    config: Config
    verdict: str
    time: Interval | None
    ratio: Interval | None  # its time over the winner's, within the round
    trials: int
    message: str = ""
    noisy: bool = False  # whether its time is

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.config.to_json(),
            "verdict": self.verdict,
            "time_us": self.time.to_json(1e6) if self.time else None,
            "ratio": self.ratio.to_json() if self.ratio else None,
            "trials": self.trials,
            "message": self.message,
            "noisy": self.noisy,
        }


@dataclass(frozen=True)
class Answer:
    """What a job that loads today's export gets for a problem. With no entry, it runs the kernel's default."""

    source: str  # exact, nearest or default
    entry: Entry | None
    distance: float | None  # doublings between the entry's sizes and the problem's

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "entry": self.entry.to_json() if self.entry else None}


@dataclass(frozen=True)
class Explanation:
    row: StudyRow
    candidates: list[Candidate]  # the round's first, then the rest; each part fastest first, failures last
    confidence: float  # of each interval in the round
    rules: list[Rule]
    answer: Answer
    others: list[StudyRow]  # the same problem on other devices and in other environments
    overruled: str = ""  # the cause, if the newest round was noisy and an older, quiet one decides

    def to_json(self) -> dict[str, Any]:
        return {
            **self.row.to_json(),
            "candidates": [candidate.to_json() for candidate in self.candidates],
            "confidence": self.confidence,
            "rules": [rule.to_json() for rule in self.rules],
            "lookup": self.answer.to_json(),
            "others": [row.to_json() for row in self.others],
            "overruled": self.overruled,
        }


def explain(store: Store, row: StudyRow) -> Explanation:
    catalog, study = store.catalog(), row.study
    rules = [rule for rule in catalog.rules if rule.covers(study.problem, study.device)]
    banned = {rule.config: rule.reason for rule in rules if rule.kind == "ban"}
    tried: dict[Config, list[TrialRow]] = defaultdict(list)
    for each in store.trial_rows([row.id]):
        tried[each.trial.config].append(each)
    rejected = {config for config, own in tried.items() if any(each.trial.status in REJECTED for each in own)}
    rounds = store.rounds(row.id)
    round_ = deciding_round(rounds, rejected | banned.keys())
    overruled = rounds[-1].noise if rounds and round_ is not rounds[-1] else ""
    comparisons, noisy = Comparisons(round_), bool(round_ and round_.noise)
    winner = row.decision.winner if row.decision else None
    candidates = [_candidate(own, winner, comparisons, noisy, banned) for own in tried.values()]
    candidates.sort(key=lambda c: (c.config != winner, not c.ratio, not c.time, c.noisy, c.time or (), c.config.key))
    others = [other for other in catalog.of_problem(study.problem) if other.id != row.id]
    return Explanation(row, candidates, comparisons.confidence, rules, look_up(catalog, study), others, overruled)


def look_up(catalog: Catalog, study: Study) -> Answer:
    """`study` need not be stored: only its problem, device and spaces are read."""
    p = study.problem
    group = [
        row
        for row in catalog.rows
        if row.kernel == p.kernel
        and (q := row.study.problem).dtype == p.dtype
        and q.pass_ == p.pass_
        and row.study.device.key == study.device.key
        and row.decision
        and not row.stale
    ]
    bans = [rule.ban for rule in catalog.rules if rule.kind == "ban"]
    entry = nearest_entry(study, Table(build_entries(group, near=p), bans))
    if entry is None:
        return Answer("default", None, None)
    distance = distance_to(p, entry.problem)
    return Answer("nearest" if distance else "exact", entry, distance)


def _candidate(
    rows: list[TrialRow], winner: Config | None, comparisons: Comparisons, noisy: bool, banned: dict[Config, str]
) -> Candidate:
    trials = [row.trial for row in rows]
    config = trials[0].config
    if fault := next((trial for trial in trials if trial.status in REJECTED), None):
        return Candidate(config, fault.status, None, None, len(trials), fault.message)
    if not trials[-1].samples and config != winner and config not in comparisons.times:
        return Candidate(config, trials[-1].status, None, None, len(trials), trials[-1].message)
    if (time := comparisons.times.get(config)) is None:
        last = min((row for row in reversed(rows) if row.trial.samples), key=lambda row: bool(row.noise))
        time, noisy = median_interval(last.trial.samples), bool(last.noise)
    verdict, ratio = "searched", None
    if winner is not None and winner in comparisons.times and config in comparisons.times:
        ratio = comparisons.speedup(winner, config)
        verdict = (
            "slower" if comparisons.beats(winner, config) else "faster" if comparisons.beats(config, winner) else "tie"
        )
    if config in banned:
        return Candidate(config, "banned", time, ratio, len(trials), banned[config], noisy)
    return Candidate(config, "winner" if config == winner else verdict, time, ratio, len(trials), noisy=noisy)
