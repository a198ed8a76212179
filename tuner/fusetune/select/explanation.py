"""Explains how a problem's config was chosen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fusetune.select.export import build_entries
from fusetune.select.fallback import Fallback, fallback
from fusetune.select.nearest import nearest_entry
from fusetune.select.overruling import why_idle
from fusetune.stats.statistics import Interval, median_interval
from fusetune.stats.verdict import REJECTED, Comparisons, deciding_round, judge
from fusetune_core.lookup import distance_to
from fusetune_core.records import IMPLAUSIBLE, MISDATED, PRUNED, Round, Study
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config

if TYPE_CHECKING:
    from fusetune.store import Catalog, Rule, Store, StudyRow, TrialRow


@dataclass(frozen=True)
class Candidate:
    """One config that was tried.

    `verdict` is `winner`, `tie`, `slower`, or `faster` (than a pin) for a config of the deciding round, and `searched`
    for one timed only outside it, whose time is not comparable. Else it is `banned`, `implausible`, or the status that
    it failed with. If the round has no time for the winner, the others are compared with the `best in round`.
    """

    config: Config
    verdict: str
    time: Interval | None
    ratio: Interval | None  # its time over the baseline's, within the round
    trials: int
    message: str = ""
    noisy: bool = False  # whether its time is
    flags: Mapping[str, str] = field(default_factory=dict)  # of the trial that gave its time

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.config.to_json(),
            "verdict": self.verdict,
            "time_us": self.time.to_json(1e6) if self.time else None,
            "ratio": self.ratio.to_json() if self.ratio else None,
            "trials": self.trials,
            "message": self.message,
            "noisy": self.noisy,
            "flags": dict(self.flags),
        }


@dataclass(frozen=True)
class Answer:
    """What a job that loads today's export gets for a problem. With no entry, it runs `fallback`."""

    source: str  # exact, nearest or default
    entry: Entry | None
    distance: float | None  # doublings between the entry's sizes and the problem's
    fallback: Fallback | None = None  # also what runs if the entry's config cannot compile or launch

    def to_json(self) -> dict[str, Any]:
        parts = {"entry": self.entry, "fallback": self.fallback}
        return {**vars(self), **{name: part.to_json() if part else None for name, part in parts.items()}}


@dataclass(frozen=True)
class Explanation:
    row: StudyRow
    candidates: list[Candidate]  # the round's first, then the rest; each part fastest first, failures last
    confidence: float  # of each interval in the round
    rules: list[Rule]
    answer: Answer
    others: list[StudyRow]  # the same problem on other devices and in other environments
    overruled: str = ""  # the cause, if the newest round was noisy and an older, quiet one decides
    baseline: Config | None = None  # of the ratios: the winner if the round timed it, and else the round's best
    idle: dict[int, str] = field(default_factory=dict)  # by rule id, why a pin does not decide; empty if it does
    flags: dict[str, str] = field(default_factory=dict)  # what is known against the results, each with its meaning

    @property
    def over_winner(self) -> bool:
        return self.baseline is None or (self.row.decision is not None and self.row.decision.winner == self.baseline)

    def to_json(self) -> dict[str, Any]:
        return {
            **self.row.to_json(),
            "candidates": [candidate.to_json() for candidate in self.candidates],
            "confidence": self.confidence,
            "rules": [{**rule.to_json(), "idle": self.idle.get(rule.id, "")} for rule in self.rules],
            "baseline": self.baseline.to_json() if self.baseline else None,
            "lookup": self.answer.to_json(),
            "others": [row.to_json() for row in self.others],
            "overruled": self.overruled,
            "flags": self.flags,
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
    comparisons = Comparisons(round_)
    winner = row.decision.winner if row.decision else None
    baseline = winner if winner in comparisons.times else _best(round_, study, rejected, banned)
    candidates = [_candidate(own, winner, baseline, round_, comparisons, banned) for own in tried.values()]
    candidates.sort(key=lambda c: (c.config != winner, not c.ratio, not c.time, c.noisy, c.time or (), c.config.key))
    others = [other for other in catalog.of_problem(study.problem) if other.id != row.id]
    idle, answer = {rule.id: why_idle(catalog, rule, [row]) for rule in rules}, look_up(catalog, study)
    flags = _flags(store, row, rounds)
    return Explanation(row, candidates, comparisons.confidence, rules, answer, others, overruled, baseline, idle, flags)


def _flags(store: Store, row: StudyRow, rounds: list[Round]) -> dict[str, str]:
    from fusetune.store.flags import flagged

    known = flagged(store)
    flags = known.of(row)
    if any(each.id in known.misdated_rounds for each in rounds):
        flags.setdefault(MISDATED, "a round that was dated in the future when it arrived counts as an older one")
    return flags


def _best(round_: Round | None, study: Study, rejected: set[Config], banned: dict[Config, str]) -> Config | None:
    """What the round would choose with no pin, or with no bans either if they leave nothing."""
    decisions = (judge(round_, study.default, excluded=out) for out in (rejected | banned.keys(), rejected))
    return next((decision.winner for decision in decisions if decision), None)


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
        return Answer("default", None, None, fallback(study, bans))
    distance = distance_to(p, entry.problem)
    return Answer("nearest" if distance else "exact", entry, distance, fallback(study, bans))


def _candidate(
    rows: list[TrialRow],
    winner: Config | None,
    baseline: Config | None,
    round_: Round | None,
    comparisons: Comparisons,
    banned: dict[Config, str],
) -> Candidate:
    trials = [row.trial for row in rows]
    config = trials[0].config
    if fault := next((trial for trial in trials if trial.status in REJECTED), None):
        return Candidate(config, fault.status, None, None, len(trials), fault.message)
    if not trials[-1].samples and config != winner and config not in comparisons.times:
        return Candidate(config, trials[-1].status, None, None, len(trials), trials[-1].message)
    timed = [row for row in reversed(rows) if row.trial.samples]
    pinned_outside = config == winner and config not in comparisons.times
    finalist = [row for row in timed if round_ and row.round_id == round_.id and not pinned_outside]
    shown = min(finalist or timed, key=lambda row: (IMPLAUSIBLE in row.trial.notes, bool(row.noise)))
    verdict, ratio = IMPLAUSIBLE if IMPLAUSIBLE in shown.trial.notes else "searched", None
    time = comparisons.times.get(config) or median_interval(shown.trial.samples)
    if baseline is not None and config in comparisons.times:
        verdict, ratio = _verdict(config, baseline, comparisons), comparisons.speedup(baseline, config)
    verdict = "banned" if config in banned else "winner" if config == winner else verdict
    return Candidate(
        config, verdict, time, ratio, len(trials), banned.get(config, ""), bool(shown.noise), flags_of(shown)
    )


def flags_of(row: TrialRow) -> dict[str, str]:
    """The name of the trial's flag, with its sentence. Empty if it has none."""
    return next(({name: row.flag} for name in (IMPLAUSIBLE, MISDATED, PRUNED) if name in row.trial.notes), {})


def _verdict(config: Config, baseline: Config, comparisons: Comparisons) -> str:
    if config == baseline:
        return "best in round"
    return (
        "slower" if comparisons.beats(baseline, config) else "faster" if comparisons.beats(config, baseline) else "tie"
    )
