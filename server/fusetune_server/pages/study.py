"""Why this winner?"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from fusetune.select import Candidate, explain
from fusetune.select.explanation import flags_of
from fusetune.select.overruling import displaced
from fusetune.store import Rule, Store, StudyRow, TrialRow
from fusetune_core.records import FOLLOWS, IMPLAUSIBLE, NOISY
from fusetune_core.table import Ban
from fusetune_core.types import TORCH, Config
from fusetune_dashboards.figures import trials
from fusetune_dashboards.units import count
from fusetune_server.pages import labels
from fusetune_server.pages.query import Context, Query, same

MAX_FINALISTS = 20
MAX_ATTEMPTS = 2000


def gather(store: Store, row: StudyRow, query: Query) -> Context:
    study, explanation = row.study, explain(store, row)
    winner = row.decision.winner if row.decision else None
    ranked = list(enumerate(explanation.candidates, 1))
    finalists = [
        trials.Finalist(_name(rank, each, row), each.config, each.verdict, *each.time)
        for rank, each in ranked
        if each.time and each.ratio
    ]
    verdicts = Counter(each.verdict for each in explanation.candidates)
    shown, pages = query.paged([pair for pair in ranked if query["verdict"] in ("", pair[1].verdict)])

    history = list(store.trial_rows([row.id]))
    search = [
        trials.Attempt(t.trial.config, t.trial.status, t.median, bool(t.noise)) for t in history if not t.round_id
    ]
    listed, trial_pages = query.paged(list(enumerate(history, 1)), "trial_page")

    timed = Counter(each.config.implementation for each in explanation.candidates if each.time and each.config.values)
    name = query.one_of(
        "implementation", study.spaces.keys() | timed.keys(), max(timed, key=timed.__getitem__, default="")
    )
    own = [each for each in explanation.candidates if each.time and each.config.implementation == name]
    plotted = [each for each in own if not each.noisy] or own
    return {
        "row": row,
        "title": labels.title(study.problem),
        "pairs": labels.telling(study.problem, study.axes),
        "explanation": explanation,
        "peak": store.peaks(study.device)[0],
        "intervals": trials.intervals(finalists[:MAX_FINALISTS]),
        "noisy_round": any(each.noisy for each in explanation.candidates if each.ratio),
        "progress": trials.progress(search[:MAX_ATTEMPTS]),
        "parallel": trials.parallel(study.spaces.get(name, {}), _times(plotted), winner),
        "parallel_noise": "all" if own and plotted[0].noisy else "some" if len(plotted) < len(own) else "",
        "implementation": name,
        "implementations": query.choice("implementation", "Implementation", same(timed), name),
        "candidates": shown,
        "warning": partial(_warning, store.catalog().rules, row),
        "pages": pages,
        "verdicts": query.choice("verdict", "Verdict", {"": "all"} | {v: f"{v} ({n})" for v, n in verdicts.items()}),
        "trials": [(number, each, flags_of(each), _notes(each)) for number, each in listed],
        "trial_pages": trial_pages,
        "back": query.link("/winners", kernel=study.problem.kernel, device=row.device_id),
        "study_link": query.study,
    }


def _warning(rules: Sequence[Rule], row: StudyRow, kind: str, config: Config) -> str:
    """What to read before pinning or banning this config here."""
    problem = row.study.problem
    here = Ban(problem.kernel, config, problem, row.study.device)
    warnings = displaced(rules, kind, here)
    elsewhere = [rule for rule in rules if rule.kind == "pin" and not rule.covers(problem, row.study.device)]
    if kind == "ban" and (pins := sum((pin.kernel, pin.config) == (problem.kernel, config) for pin in elsewhere)):
        warnings.append(f"It has {count(pins, 'pin')} elsewhere, which a wider ban may overrule.")
    return " ".join(warnings)


def _notes(row: TrialRow) -> labels.Pairs:
    """Less what the trial's flag already says, and the ids that put rounds in order."""
    said = {FOLLOWS, *flags_of(row), *([NOISY] if IMPLAUSIBLE in row.trial.notes else [])}
    return [(name, note) for name, note in row.trial.notes.items() if name not in said]


def _name(rank: int, candidate: Candidate, row: StudyRow) -> str:
    name = candidate.config.implementation
    return f"#{rank} " + ("default" if candidate.config == row.study.default else "PyTorch" if name == TORCH else name)


def _times(candidates: Sequence[Candidate]) -> dict[Config, float]:
    return {c.config: c.time.value for c in candidates if c.time}
