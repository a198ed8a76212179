"""Gives cases to `fusetune.bench`, and reads its rows."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from candidates import DEFAULT, TUNED, Contender, inputs_of, limit
from cases import Case, Function
from device import DEVICE

import fusetune
from fusetune.microbench.session import CURRENT, Benchmark, Session
from fusetune.select.benchmarks import Row, rows_of
from fusetune_core.records import Comparison, Run

PEER_TOLERANCE = 0.1  # loose: a peer may round differently
TIMEOUT = 600  # seconds for a call, which may compile

Times = dict[str, float]
Rows = Mapping[str, Row]  # of one point, by candidate


class Timed(NamedTuple):
    case: Case
    times: Times
    noisy: bool
    notes: list[str]


class _Reporting(Session):
    """Hands over each point as it ends, so that a run that is stopped keeps what it had."""

    force = True  # this process only waits, but holds a context on the same GPU

    def __init__(self, values: Sequence[Any], report: Callable[[Any, Rows], None]) -> None:
        self._values, self._report = iter(values), report

    def began(self, benchmark: Benchmark, run: Run, points: int) -> None:
        self._run = run

    def take(self, measure: Callable[[], Comparison]) -> Comparison:
        comparison = measure()
        self._report(next(self._values), {row["candidate"]: row for row in rows_of(comparison, self._run)})
        return comparison


def bench_each(
    candidates: Mapping[str, Function],
    inputs: Function,
    cases: Sequence[Any],
    report: Callable[[Any, Rows], None],
    **options: Any,
) -> None:
    """`fusetune.bench` with the cases as its axis, so that they share a worker."""
    torch.cuda.empty_cache()  # the worker needs the memory that this process has cached
    token, name = CURRENT.set(_Reporting(cases, report)), Path(sys.argv[0]).stem
    try:
        fusetune.bench(candidates, inputs, {"case": cases}, name=name, device=str(DEVICE), timeout=TIMEOUT, **options)
    finally:
        CURRENT.reset(token)


def within(share: float, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    if not error <= share:
        raise AssertionError(f"it differs from PyTorch's by {error:.2%} of the largest value")


def require(label: str, *rows: Row) -> None:
    """Stops the script unless these candidates ran, and were found right."""
    for row in rows:
        if row["status"] != "ok" or not row["checked"]:
            raise SystemExit(f"{label}: {row['candidate']}: {row['status']}: {row['message']}")


def seconds(row: Row) -> float:
    return row["time_us"]["value"] / 1e6


def _read(case: Case, rows: Rows) -> Timed:
    """A peer that fails, or computes something else, is left out with a note: its time would mean nothing."""
    ours = [name for name in (TUNED, DEFAULT) if name in rows]
    require(case.label, *(rows[name] for name in (next(iter(case.peers)), *ours)))
    times, ways = Times(), {name: peer for name, (peer, _) in case.ways().items()}
    for name in (*ours, *ways, *case.limits):
        if rows[name]["status"] == "ok":
            peer, taken = ways.get(name, name), seconds(rows[name])
            times[peer] = min(taken, times.get(peer, taken))
    notes = [
        f"{name} is left out: {rows[name]['status']}: {' '.join(rows[name]['message'].split()):.200}"
        for name in (*ways, *case.limits)
        if ways.get(name, name) not in times or rows[name]["status"] == "wrong"
    ]
    noisy = rows[TUNED]["noisy"]
    return Timed(case, times, noisy, notes + [rows[TUNED]["message"]] * noisy)


def compare(cases: Sequence[Case], report: Callable[[Timed], None], default: bool = True, cache: str = "cold") -> None:
    """Times each case in one round, with the loaded table. Those of one pass, checked alike, go together."""
    groups: dict[tuple[Any, ...], list[Case]] = {}
    for case in cases:
        key = case.backward, next(iter(case.peers)), case.tolerance, case.rough, tuple(case.unchecked)
        groups.setdefault(key, []).append(case)
    for (backward, _, tolerance, rough, unchecked), group in groups.items():
        # A candidate that a case lacks fails at once there, and its row is not read.
        ours, peers = [TUNED, *[DEFAULT] * default], [name for case in group for name in case.ways()]
        limits = {name: partial(limit, name) for case in group for name in case.limits}
        checks = {name: name not in unchecked and (rough or partial(within, PEER_TOLERANCE)) for name in peers[1:]}
        checks |= dict.fromkeys(ours, tolerance is None or partial(within, tolerance)) | dict.fromkeys(limits, False)
        bench_each(
            {name: Contender(name) for name in (*peers, *ours)} | limits,
            inputs_of,
            group,
            lambda case, rows: report(_read(case, rows)),
            backward=backward,
            cache=cache,
            check=checks,
        )
