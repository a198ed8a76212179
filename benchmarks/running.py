"""Tunes a benchmark's cases with `tune run`, compares them with their peers, and prints the table."""

import argparse
import contextlib
from collections.abc import Sequence

import torch
from cases import Case
from comparing import Timed, Times, compare
from device import DEVICE
from goals import speedup
from printing import heading, row
from sweeping import compile_ahead, tune

import fusetune_kernels as fk
from fusetune_core.types import TORCH, Problem
from fusetune_kernels.runtime.devices import describe_device


def _problems(cases: Sequence[Case]) -> list[Problem]:
    return [call.problem for case in cases for call in case.calls()]


def _rehearse(cases: Sequence[Case], args: argparse.Namespace, trials: int) -> None:
    for case in cases:
        for _, function in case.ways().values():
            with contextlib.suppress(Exception):  # the real run reports it
                case.bound(function, case.inputs())()
    compile_ahead(_problems(cases), args, trials)


def _config_notes(case: Case) -> list[str]:
    call = case.calls()[-1]
    if call.source != "exact":
        return [f"the sweep did not reach it, so it runs the {call.source} config"]
    return [f"the winner is PyTorch's own operator ({call.config})"] * (call.config.implementation == TORCH)


def run_cases(title: str, cases: Sequence[Case], args: argparse.Namespace, trials: int) -> dict[str, Times]:
    """Prints a row as each case ends: our time, and how many times longer each of the others takes.

    The tuned table stays loaded.
    """
    cases, trials = [case for case in cases if args.only in case.label], 6 if args.quick else trials
    if args.rehearse:
        _rehearse(cases, args, trials)
        raise SystemExit
    problems = _problems(cases)
    torch.cuda.empty_cache()  # `tune run` is another process, and needs the memory that this one has cached
    fk.load_configs(tune(problems, args, trials))
    notes = {case.label: _config_notes(case) for case in cases}
    names = list(dict.fromkeys(name for case in cases for name in ("default", *case.peers, *case.limits)))
    print(f"\n## {title}\n\n{describe_device(DEVICE)}, torch {torch.__version__}. Ratios are their time over ours.\n")
    heading("case", "tuned, µs", *names)
    results: dict[str, Times] = {}

    def report(timed: Timed) -> None:
        times = results[timed.case.label] = timed.times
        ratios = (f"{times[name] / times['tuned']:.2f}" if name in times else "" for name in names)
        row(timed.case.label, f"{times['tuned'] * 1e6:,.1f}{' (noisy)' * timed.noisy}", *ratios)
        notes[timed.case.label] += timed.notes

    compare(cases, report)
    row("geometric mean", "", *(f"{speedup(results.values(), name):.2f}" for name in names))
    print("", *(f"- {label}: {note}" for label, found in notes.items() for note in found), "", sep="\n")
    return results
