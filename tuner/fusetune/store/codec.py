"""Converts records to database rows and back."""

import json
import statistics
import struct
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Row

from fusetune.stats.statistics import Interval
from fusetune.stats.verdict import Decision, Substitute, noise_of
from fusetune.store.types import Build, Progress, Rule, RunRow, TrialRow, digest, study_id
from fusetune_core.axes import Axis
from fusetune_core.fields import MAX_TEXT
from fusetune_core.records import IMPLAUSIBLE, MISDATED, NOISY, Run, Study, Trial
from fusetune_core.table import Ban, Entry, Table
from fusetune_core.types import Config, Device, Environment, Problem, canonical

_NOISE = "\nnoisy: "  # joins a decision's cause of noise to its reason, where an older fusetune shows it too


class Flags(NamedTuple):
    """What a database knows against some studies' results, which it adds to their trials as it reads them."""

    noisy: Mapping[str | None, str] = {}  # the cause, by round
    implausible: Mapping[str, str] = {}  # the cause, by trial
    misdated: Collection[str] = ()  # rounds


_UNFLAGGED = Flags()


@lru_cache(65536)
def config_of(key: str) -> Config:
    return Config.from_json(json.loads(key))


@lru_cache(32768)
def problem_of(key: str) -> Problem:
    """The text was canonical when it was stored, so it needs no sorting or checking, and is its own key."""
    data = json.loads(key)
    sizes, options = tuple(data["sizes"].items()), tuple(data["options"].items())
    problem = Problem(data["kernel"], data["pass"], data["dtype"], sizes, options)
    vars(problem)["key"] = key
    return problem


@lru_cache(1024)
def device_of(key: str) -> Device:
    return Device.from_json(json.loads(key))


@lru_cache(1024)
def environment_of(key: str) -> Environment:
    return Environment.from_json(json.loads(key))


@lru_cache(1024)
def _axes_of(body: str) -> tuple[Axis, ...]:
    return tuple(map(Axis.from_json, json.loads(body)))


@lru_cache(4096)
def _spaces_of(body: str) -> dict[str, dict[str, tuple[Any, ...]]]:
    return {name: {key: tuple(values) for key, values in space.items()} for name, space in json.loads(body).items()}


@lru_cache(1024)
def _axes_text(axes: tuple[Axis, ...]) -> str:
    return canonical([axis.to_json() for axis in axes])


def shorten(text: str) -> str:
    """Cuts the middle out of a long text, so that a batch can carry it."""
    half = MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[: half - 1]}…{text[-half:]}"


def run_values(run: Run) -> dict[str, Any]:
    return {
        **{name: value for name, value in vars(run).items() if name not in ("user", "labels")},
        **Progress()._asdict(),
        "device": run.device.key,
        "command": shorten(run.command),
        "peak_flops": canonical(dict(run.peak_flops)),
        "trials": 0,
        "active": run.started,
    }


def run_row(row: Row[Any]) -> RunRow:
    peaks = row.peak_bytes_per_s, json.loads(row.peak_flops)
    run = Run(device_of(row.device), row.host, row.command, row.driver, row.device_uuid, *peaks, row.id, row.started)
    return RunRow(run, Progress(row.reported, row.planned, row.done, row.finished), row.trials, row.active)


def study_values(study: Study, documents: dict[str, str]) -> dict[str, Any]:
    """A new study's row. The texts that it refers to are added to `documents`."""
    spaces = {name: {key: list(values) for key, values in space.items()} for name, space in study.spaces.items()}
    texts = {"axes_id": _axes_text(tuple(study.axes)), "spaces_id": json.dumps(spaces, allow_nan=False)}
    ids = {column: digest(text) for column, text in texts.items()}
    documents.update({ids[column]: text for column, text in texts.items()})
    return {
        **ids,
        "id": study_id(study),
        "kernel": study.problem.kernel,
        "problem": study.problem.key,
        "device": study.device.key,
        "environment": study.environment.key,
        "default_config": study.default.key,
        "bytes": int(study.bytes),
        "flops": int(study.flops),
        "seen": 0.0,
        "statuses": "{}",
        "updated": 0.0,
    }


def study_of(row: Any, documents: Mapping[str, str]) -> Study:
    return Study(
        problem_of(row.problem),
        device_of(row.device),
        environment_of(row.environment),
        _axes_of(documents[row.axes_id]),
        _spaces_of(documents[row.spaces_id]),
        config_of(row.default_config),
        row.bytes,
        row.flops,
    )


def trial_values(trial: Trial, study: str, round_id: str | None) -> dict[str, Any]:
    notes = {key: note for key, note in trial.notes.items() if key not in (IMPLAUSIBLE, MISDATED)}
    return {
        **vars(trial),
        "study_id": study,
        "round_id": round_id,
        "config": trial.config.key,
        "median": float(statistics.median(trial.samples)) if trial.samples else None,
        "message": shorten(trial.message),
        "notes": canonical(notes) if notes else "",
        "samples": struct.pack(f"<{len(trial.samples)}d", *trial.samples),
    }


def trial_row(row: Any, flags: Flags = _UNFLAGGED) -> TrialRow:
    _, id_, study, run, round_id, config, status, median, repeatable, workspace, created, message, notes, packed = row
    samples = struct.unpack(f"<{len(packed) // 8}d", packed)
    notes = json.loads(notes) if notes else {}
    if cause := flags.implausible.get(id_):
        notes |= {IMPLAUSIBLE: cause, NOISY: cause}
    if round_id in flags.misdated:
        notes[MISDATED] = True
    trial = Trial(run, config_of(config), status, samples, message, repeatable, workspace, notes, id_, created)
    return TrialRow(trial, study, round_id, median, noise_of(trial) or flags.noisy.get(round_id, ""))


def decision_text(decision: Decision | None) -> str | None:
    if decision is None:
        return None
    d = decision
    ties, substitutes = [tie.key for tie in d.ties], [(each.config.key, *each[1:]) for each in d.substitutes]
    head = d.winner.key, d.time, d.over_default, d.over_torch, d.why + (d.noise and _NOISE + d.noise)
    return canonical((*head, ties, substitutes, d.repeatable, d.pinned, d.round_id))


def decision_of(text: str | None) -> Decision | None:
    if text is None:
        return None
    winner, time, over_default, over_torch, why, ties, substitutes, repeatable, pinned, round_id = json.loads(text)
    why, _, noise = why.partition(_NOISE)
    return Decision(
        config_of(winner),
        Interval(*time),
        over_default and Interval(*over_default),
        over_torch and Interval(*over_torch),
        why,
        tuple(map(config_of, ties)),
        tuple([Substitute(config_of(key), *figures) for key, *figures in substitutes]),
        repeatable,
        pinned,
        round_id,
        noise,
    )


def winner_of(decision: str | None) -> Config | None:
    return config_of(json.loads(decision)[0]) if decision else None


def build_target(problem: Problem, arch: str, environment: Environment) -> str:
    return digest(canonical([problem.key, arch, environment.key]))


def build_values(build: Build) -> dict[str, Any]:
    target = build_target(build.problem, build.arch, build.environment)
    body = canonical({**build.to_json(), "message": shorten(build.message)})
    return {"id": digest(target + build.config.key), "target": target, "body": body}


def build_of(body: str) -> Build:
    return Build.from_json(json.loads(body))


def rule_of(row: Row[Any]) -> Rule:
    problem, device = row.problem and problem_of(row.problem), row.device and device_of(row.device)
    return Rule(**{**row._asdict(), "config": config_of(row.config), "problem": problem, "device": device})


def table_of(content: bytes) -> Table:
    """A release, which was checked when it was published. Its entries share objects with the catalog."""
    data, encode = json.loads(content), json.JSONEncoder(separators=(",", ":")).encode  # its keys are already sorted
    parsers = {"problem": problem_of, "device": device_of, "environment": environment_of, "config": config_of}
    entries = (
        Entry(**each | {name: of(encode(each[name])) for name, of in parsers.items()}) for each in data["entries"]
    )
    return Table(entries, map(Ban.from_json, data["bans"]))
