"""What the kernel benchmarks share: tune the cases with `tune run`, then time them beside their peers, interleaved."""

import argparse
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from gpu_check import GOAL
from sweeping import compile_ahead, tune
from timing import DEVICE, Function, Times, heading, interleave, row

import fusetune_kernels as fk
from fusetune_core.table import Table
from fusetune_core.types import TORCH, Problem
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime import tables
from fusetune_kernels.runtime.devices import describe_device

ROTATED_BYTES = 96 << 20  # inputs are rotated through this much memory, to keep them out of the caches
BANDWIDTH_BOUND_BYTES = 256 << 20  # a call that moves less may show the host's time, or the caches' speed
PEER_TOLERANCE = 0.1  # loose: a peer may round differently


@dataclass
class Case:
    """`ours(*inputs())` and its peers. A backward case times the gradients of the inputs that require them."""

    label: str
    inputs: Callable[[], tuple[Any, ...]]
    ours: Function
    peers: Mapping[str, Function]  # the first is the one that our result is checked against
    backward: bool = False
    limits: Mapping[str, Function] = field(default_factory=dict)  # timed as they are, whichever the pass
    gradient: Callable[[torch.Tensor], torch.Tensor] = lambda out: torch.randn(out.shape, device=DEVICE).to(out.dtype)
    tolerance: float = 0.02  # of the largest value
    widened: bool = False  # check against the first peer in fp32, where its half-precision sums are too poor
    notes: list[str] = field(default_factory=list)

    def bound(self, function: Function, inputs: tuple[Any, ...], grad: Any = None) -> Callable[[], Any]:
        if not self.backward:
            return lambda: function(*inputs)
        out = function(*inputs)
        wanted = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
        grad = self.gradient(out) if grad is None else grad
        return lambda: torch.autograd.grad(out, wanted, grad, retain_graph=True)

    def problems(self) -> list[Problem]:
        call = self.bound(self.ours, self.inputs())
        with fk.trace() as calls:
            call()
        return [each.problem for each in calls]

    def work(self, unit: Literal["bytes", "flops"]) -> int:
        """The least that one call must do, by its kernels' own counts."""
        return sum(getattr(find_kernel(problem.kernel), unit)(problem) for problem in self.problems())


def _problems(cases: Sequence[Case]) -> list[Problem]:
    return [problem for case in cases for problem in case.problems()]


def rehearse(cases: Sequence[Case], args: argparse.Namespace, trials: int) -> None:
    for case in cases:
        for function in (case.ours, *_working_peers(case, case.inputs()).values()):
            case.bound(function, case.inputs())()
    compile_ahead(_problems(cases), args, trials)


def table_switch(table: Path) -> Callable[[str], None]:
    """Loads the table for every contender but "default"."""
    tuned = Table.read(table)

    def before(name: str) -> None:
        if (tables.loaded() is None) != (name == "default"):
            tables.install(None if name == "default" else tuned)

    return before


def _error(case: Case, inputs: tuple[Any, ...], function: Function) -> float:
    """How far the results of `function` are from the first peer's, as a share of their largest value."""
    results = []
    for each, widened in ((function, False), (next(iter(case.peers.values())), case.widened)):
        dtypes = (torch.float32 if widened else t.dtype for t in inputs)
        fresh = tuple(
            t.detach().to(to, copy=True).requires_grad_(t.requires_grad) for t, to in zip(inputs, dtypes, strict=True)
        )
        torch.manual_seed(0)
        result = case.bound(each, fresh)()
        results.append(result if isinstance(result, tuple) else (result,))
    errors = [(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in zip(*results, strict=True)]
    return float(torch.stack([error.float() for error in errors]).max())


def _working_peers(case: Case, inputs: tuple[Any, ...]) -> dict[str, Function]:
    """A peer that fails, or computes something else, is left out with a note: its time would mean nothing."""
    working = dict(list(case.peers.items())[:1])
    for name, function in list(case.peers.items())[1:]:
        try:
            if not (error := _error(case, inputs, function)) <= PEER_TOLERANCE:
                raise ValueError(f"its result differs from PyTorch's by {error:.1%} of the largest value")
            working[name] = function
        except Exception as problem:
            case.notes.append(f"{name} is left out: {type(problem).__name__}: {' '.join(str(problem).split()):.200}")
    return working


def measure(case: Case, table: Path, seconds: float) -> Times:
    first, before = case.inputs(), table_switch(table)
    before("tuned")
    with fk.trace() as calls:
        if not (error := _error(case, first, case.ours)) <= case.tolerance:
            raise SystemExit(f"{case.label}: our result differs from PyTorch's by {error:.1%} of the largest value")
    if calls[-1].source != "exact":
        case.notes.append(f"the sweep did not reach it, so it runs the {calls[-1].source} config")
    elif calls[-1].config.implementation == TORCH:
        case.notes.append(f"the winner is PyTorch's own operator ({calls[-1].config})")
    size = sum(each.untyped_storage().nbytes() for each in first)
    copies = [first, *(case.inputs() for _ in range(min(ROTATED_BYTES // size, 31)))]
    functions = {"tuned": case.ours, "default": case.ours, **_working_peers(case, first)}
    grads = [case.gradient(case.ours(*inputs)) if case.backward else None for inputs in copies]
    contenders = {
        name: [case.bound(function, *each) for each in zip(copies, grads, strict=True)]
        for name, function in functions.items()
    }
    for name, limit in case.limits.items():
        plain = [[each.detach() for each in inputs] for inputs in copies]
        contenders[name] = [lambda limit=limit, inputs=inputs: limit(*inputs) for inputs in plain]
    return interleave(contenders, before, seconds)


def run_cases(title: str, cases: Sequence[Case], args: argparse.Namespace, trials: int) -> dict[str, Times]:
    """Prints a row as each case ends: our time, and how many times longer each of the others takes."""
    cases, trials = [case for case in cases if args.only in case.label], 6 if args.quick else trials
    if args.rehearse:
        rehearse(cases, args, trials)
        raise SystemExit
    problems = _problems(cases)
    torch.cuda.empty_cache()  # `tune run` is another process, and needs the memory that this one has cached
    table = tune(problems, args, trials)
    names = list(dict.fromkeys(name for case in cases for name in ("default", *case.peers, *case.limits)))
    print(f"\n## {title}\n\n{describe_device(DEVICE)}, torch {torch.__version__}. Ratios are their time over ours.\n")
    heading("case", "tuned, µs", *names)
    results = {}
    for case in cases:
        times = results[case.label] = measure(case, table, 0.3 if args.quick else 1.0)
        ratios = (f"{times[name] / times['tuned']:.2f}" if name in times else "" for name in names)
        row(case.label, f"{times['tuned'] * 1e6:,.1f}", *ratios)
    row("geometric mean", "", *(f"{speedup(results.values(), name):.2f}" for name in names))
    print("", *(f"- {case.label}: {note}" for case in cases for note in case.notes), "", sep="\n")
    return results


def goal(aim: str, wanted: float, form: str, figures: Mapping[str, float]) -> None:
    """On a GPU, a row that sets the worst case's figure against a goal. Only an H100 can meet or miss it."""
    if DEVICE.type != "cuda":
        return
    result = "not judged: no case that it covers was run"
    if figures:
        worst, card = min(figures, key=figures.__getitem__), describe_device(DEVICE).name
        verdict = f"not judged on {card}" if "H100" not in card else "met" if figures[worst] >= wanted else "MISSED"
        result = f"{verdict}: {form.format(figures[worst])} at worst, for {worst}"
    row(f"{GOAL}{aim.format(form.format(wanted))}", result)


def bandwidth_goal(name: str, cases: Iterable[Case], results: Mapping[str, Times]) -> None:
    """The least bytes that a call must move, a second, as a share of those that `clone` of its first input moves."""
    shares = {}
    for case in cases if DEVICE.type == "cuda" else ():
        if (times := results.get(case.label)) and (moved := case.work("bytes")) >= BANDWIDTH_BOUND_BYTES:
            shares[case.label] = moved / times["tuned"] / (2 * case.inputs()[0].nbytes / times["clone"])
    goal(f"{name} at {{}} of a copy's bandwidth", 0.9, "{:.1%}", shares)


def speedup(results: Iterable[Times], *peers: str) -> float:
    """The geometric mean of the fastest of `peers` over ours, on the cases that have them."""
    ratios = [min(t[peer] for peer in peers) / t["tuned"] for t in results if all(peer in t for peer in peers)]
    return statistics.geometric_mean(ratios) if ratios else math.nan


def slower(results: Mapping[str, Times], peer: str, slack: float) -> str:
    """The cases that lose to `peer` by more than both 5% and `slack` seconds."""
    losses = [
        f"{label} (+{(t['tuned'] - t[peer]) * 1e6:,.1f} µs)"
        for label, t in results.items()
        if t["tuned"] > max(1.05 * t[peer], t[peer] + slack)
    ]
    return "; ".join(losses) or f"none of {len(results)}"
