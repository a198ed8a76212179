"""Trials as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from fusetune_core.errors import InputError

if TYPE_CHECKING:
    from fusetune.store import Store, StudyRow

_TRIAL_COLUMNS = ("config", "status", "median_us", "samples_us", "repeatable", "workspace_bytes", "message")
_ID_COLUMNS = ("created", "trial_id", "round_id", "run_id", "study_id")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def trials_csv(store: Store, rows: Sequence[StudyRow]) -> Iterator[str]:
    """Lines of CSV: a header, then every trial of these studies. Each axis has a column.

    The last one, `noisy`, has the cause for a trial that was disturbed or was part of a noisy round.
    """
    axes = list(dict.fromkeys(name for row in rows for name in row.point))
    fixed = ("kernel", "device", "environment", "stale", *_TRIAL_COLUMNS, *_ID_COLUMNS, "noisy")
    yield csv_line([*fixed[:4], *(f"axis_{name}" if name in fixed else name for name in axes), *fixed[4:]])
    by_id = {row.id: row for row in rows}
    for trial, study_id, round_id, median, noise in store.trial_rows(list(by_id)):
        row = by_id[study_id]
        study, samples = row.study, " ".join(f"{sample * 1e6:.6g}" for sample in trial.samples)
        place = study.problem.kernel, str(study.device), str(study.environment), row.stale
        times = median and float(f"{median * 1e6:.6g}"), samples
        result = str(trial.config), trial.status, *times, trial.repeatable, trial.workspace_bytes, trial.message
        when = datetime.fromtimestamp(trial.created, UTC).isoformat(timespec="milliseconds")
        ids = trial.id, round_id, trial.run_id, study_id
        yield csv_line([*place, *map(row.value, axes), *result, when, *ids, noise])


def replay_csv(store: Store, row: StudyRow) -> Iterator[str]:
    """One problem's configs in the form that `tune replay` reads: the parameters, `status` and `time_ms`.

    That form cannot flag a time, so noisy ones are left out.
    """
    times = store.times([row.id], quiet_only=True)[row.id]
    if not times:
        raise InputError(f"{row.study.problem} has {'only noisy' if row.trials else 'no'} trials")
    names = sorted({name for config in times for name, _ in config.values})
    if clash := {"implementation", "status", "time_ms"}.intersection(names):
        raise InputError(f"a parameter is named {clash.pop()}, which is a column that `tune replay` keeps for itself")
    several = len({config.implementation for config in times}) > 1 or not names
    yield csv_line(["implementation"] * several + [*names, "status", "time_ms"])
    for config, time in times.items():
        result = ("failed", None) if time is None else ("ok", float(f"{time * 1e3:.6g}"))
        yield csv_line([config.implementation] * several + [*map(config.params.get, names), *result])


def csv_line(values: Iterable[Any]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerow(map(_cell, values))
    return out.getvalue()


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    return "'" * bool(_FORMULA.match(value)) + _CONTROL.sub("\ufffd", value)
