"""One problem's trials in T4, the Open Autotuning Results Schema."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from fusetune.stats.verdict import REJECTED
from fusetune_core.errors import InputError
from fusetune_core.records import NOISY, Trial
from fusetune_core.types import Config

if TYPE_CHECKING:
    from fusetune.store import Store, StudyRow

SCHEMA_VERSION = "1.0.0"
INVALIDITY = {
    "ok": "correct",
    "wrong": "correctness",
    "unrepeatable": "correctness",
    "compile_error": "compile",
    "out_of_resources": "runtime",
    "timeout": "timeout",
    "crash": "runtime",
}


def t4_json(store: Store, row: StudyRow) -> str:
    """A result for each config, in the order first tried. T4 cannot flag a time, so noisy ones are left out."""
    study, times = row.study, store.times([row.id], quiet_only=True)[row.id]
    if not times:
        raise InputError(f"{study.problem} has {'only noisy' if row.trials else 'no'} trials")
    if any("implementation" in config.params for config in times):
        raise InputError("a parameter is named implementation, which is a name that `tune replay` keeps for itself")
    trials: dict[Config, list[Trial]] = defaultdict(list)
    for each in store.trial_rows([row.id]):
        if each.trial.config in times:
            trials[each.trial.config].append(each.trial)
    named = len({config.implementation for config in times}) > 1 or not any(config.values for config in times)
    metadata = {
        "timeunit": "milliseconds",
        "autotuner": "fusetune",
        "device": study.device.name,
        "problem": study.problem.to_json(),
        "software": study.environment.to_json(),
    }
    results = [_result(tried, times[config], named) for config, tried in trials.items()]
    document = {"schema_version": SCHEMA_VERSION, "metadata": metadata, "results": results}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _result(trials: Sequence[Trial], seconds: float | None, named: bool) -> dict[str, Any]:
    if seconds is None:
        counted = [trial for trial in trials if trial.status in REJECTED] or [t for t in trials if not t.samples]
    else:
        counted = [trial for trial in trials if trial.samples and not trial.notes.get(NOISY)]
    last = counted[-1]
    return {
        "timestamp": datetime.fromtimestamp(last.created, UTC).isoformat(timespec="milliseconds"),
        "configuration": ({"implementation": last.config.implementation} if named else {}) | last.config.params,
        "times": {"runtimes": [sample * 1e3 for trial in counted for sample in trial.samples]},
        "invalidity": INVALIDITY[last.status],
        "correctness": int(seconds is not None),
        "objectives": ["time"],
        "measurements": [] if seconds is None else [{"name": "time", "value": seconds * 1e3, "unit": "ms"}],
    }
