"""Converts a benchmark's comparisons to database rows and back."""

import itertools
import json
import struct
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection

from fusetune.store import codec, runs
from fusetune.store.types import digest
from fusetune_core.records import Commit, Comparison, Run, Trial
from fusetune_core.types import Config, canonical


def series_id(comparison: Comparison, device_key: str) -> str:
    """Names one benchmark on one device with one set of options. It is the same in every database."""
    return digest(canonical([comparison.benchmark, device_key, dict(comparison.options)]))


def point_id(comparison: Comparison) -> str:
    return digest(canonical(dict(comparison.point)), 16)


def values_of(comparison: Comparison, device_key: str) -> dict[str, Any]:
    """The body is not canonical JSON, because a point's keys are in the order of its axes."""
    body, commit = comparison.to_json(), comparison.commit
    samples = [*comparison.yardstick, *(sample for trial in comparison.trials for sample in trial.samples)]
    body["yardstick"], body["commit"]["branch"] = len(comparison.yardstick), codec.shorten(commit.branch)
    for trial in body["trials"]:
        notes = {key: codec.shorten(note) if isinstance(note, str) else note for key, note in trial["notes"].items()}
        trial.update(samples=len(trial["samples"]), message=codec.shorten(trial["message"]), notes=notes)
    return {
        "id": comparison.id,
        "run_id": comparison.run_id,
        "series_id": series_id(comparison, device_key),
        "point_id": point_id(comparison),
        "sha": commit.sha,
        "dirty": commit.dirty,
        "noisy": bool(comparison.noise),
        "committed": commit.time,
        "created": comparison.created,
        "trials": len(comparison.trials),
        "body": json.dumps(body, separators=(",", ":"), allow_nan=False, ensure_ascii=False),
        "samples": struct.pack(f"<{len(samples)}d", *samples),
    }


def comparison_of(row: Any) -> Comparison:
    body, samples = json.loads(row.body), iter(struct.unpack(f"<{len(row.samples) // 8}d", row.samples))

    def take(count: int) -> tuple[float, ...]:
        return tuple(itertools.islice(samples, count))

    yardstick = take(body["yardstick"])
    trials = tuple(
        Trial(**each | {"config": Config.from_json(each["config"]), "samples": take(each["samples"])})
        for each in body["trials"]
    )
    return Comparison(**body | {"trials": trials, "commit": Commit(**body["commit"]), "yardstick": yardstick})


def with_runs(connection: Connection, rows: Iterable[Any]) -> list[tuple[Comparison, Run]]:
    found = [comparison_of(row) for row in rows]
    by_id = {row.run.id: row.run for row in runs.with_ids(connection, {each.run_id for each in found})}
    return [(each, by_id[each.run_id]) for each in found]
