"""Made-up databases that give every dashboard page something to show."""

import time
from dataclasses import replace

from fusetune.select import publish
from fusetune.store import Batch
from fusetune_core.axes import Axis
from fusetune_core.records import NOISY, Study
from fusetune_core.types import Config, Device, Environment, Problem
from support import history

MARKUP = '<a href="/runs">x</a></script><b id="injected">&amp; %{x} {{7*7}} \'"'


def fill_team(store):
    """Two kernels, two devices, a stale environment, a pin, two releases, a changed draft and a running sweep."""
    history.fill(store, 12, 12)
    publish(store, reviewed_against=None, who="first", note="the first table")
    later = {"environment": history.NEWER_ENVIRONMENT, "started": history.EPOCH + 1000}
    studies = history.fill(store, 72, 24, first=2, **later)
    history.fill(store, 8, 12, device=history.OTHER_DEVICE, **later)
    history.fill(store, 4, 12, kernel="rms_norm", **later)
    publish(store, reviewed_against=1, who="second", note="a newer compiler", name="autumn")
    store.rules.pin(studies[0], history.TORCH, who="second", reason="a driver bug")
    run = history.make_run(started=time.time() - 100, host="node-busy")
    store.add_run(run)
    store.set_progress(run.id, planned=40, done=10)
    return studies


def fill_times(store, times, **place):
    """One round for each point, in which the winner takes the given seconds and the default twice as long."""
    run = history.make_run()
    store.add_run(run)
    studies = []
    for point, seconds in times:
        studies.append(history.make_study(**place, **point))
        finalists = {history.config(64): seconds, history.DEFAULT: 2 * seconds, history.TORCH: 3 * seconds}
        store.add_round(studies[-1], history.make_round(run, finalists, noise=0))
    return studies


def fill_markup(store):
    """A user's kernel in which every name, value and message is MARKUP. Its axes are named like URL parameters."""
    axes = (Axis("page", 1), Axis(MARKUP, MARKUP, "layout"))
    values = (MARKUP, "plain", "bad")
    default, best, broken = (Config.of(MARKUP, {MARKUP: value}) for value in values)
    spaces, studies = {MARKUP: {MARKUP: values}}, []
    for units in (1, 2):
        device = Device("cpu", MARKUP, MARKUP, units)
        run = replace(history.make_run(device, time.time()), host=MARKUP, command=MARKUP, peak_flops={MARKUP: 1e9})
        store.add_run(run)
        for page in (1, 2):
            for layout in values[:2]:
                problem = Problem.of(MARKUP, "forward", MARKUP, {"page": page}, {MARKUP: layout})
                study = Study(problem, device, Environment(MARKUP, MARKUP, MARKUP), axes, spaces, default, 1000, 1000)
                store.add_trial(study, history.make_trial(run, default, 2e-5, notes={MARKUP: MARKUP}))
                store.add_trial(study, history.make_trial(run, broken, status="crash", message=f"{MARKUP}\n{MARKUP}"))
                store.add_round(study, history.make_round(run, {default: 2e-5, best: 1e-5}))
                studies.append(study)
    publish(store, reviewed_against=None, who=MARKUP, note=MARKUP)
    store.rules.ban(MARKUP, best, problem=studies[-1].problem, who=MARKUP, reason=MARKUP)
    return studies


def fill_noisy(store):
    """Four quiet problems that gain 2×, one of them with an option that the rest omit, and a noisy one of 1000×."""
    fill_times(store, [({"seq_len": n}, n * 1e-8) for n in (512, 1024, 2048)])
    store.add_run(run := history.make_run())
    plain = history.make_study()
    problem = replace(plain.problem, options=(("training", True), *plain.problem.options))
    training = replace(plain, problem=problem, axes=(*plain.axes, Axis("training", False, "option")))
    store.add_round(training, history.make_round(run, {history.config(128): 1e-5, history.DEFAULT: 2e-5}, noise=0))
    noisy, times = history.make_study(seq_len=4096), {history.config(64): 1e-4, history.DEFAULT: 0.1}
    store.add_round(noisy, history.make_round(run, times, noise=0, notes={NOISY: "waited for a core"}))
    return noisy


def fill_flagged(store):
    """A sound problem, and two more that are returned: one with an impossible time, one from a clock a day ahead."""
    fill_times(store, [({"seq_len": 4096}, 5e-5)])
    store.add_run(run := history.make_run())
    implausible, misdated = history.make_study(seq_len=8192), history.make_study(seq_len=16384)
    times = {history.config(64): 1e-4, history.DEFAULT: 2e-4}
    store.add_round(implausible, history.make_round(run, times | {history.config(64): 1e-9}, noise=0))
    store.add_round(misdated, history.make_round(run, times, noise=0, created=time.time() + 86400))
    return implausible, misdated


def fill_benchmarks(store):
    """Seven versions of one benchmark, stored newest first, in which `mine` slows at commit 2 and recovers at 5.

    Commit 3 is noisy and fast, and so would hide or fake a step if it were a base, as would the dirty tree on top of 1.
    The same benchmark also has one result on another device, one of the backward pass and one with a cold cache.
    """
    run, other = history.make_run(), history.make_run(history.OTHER_DEVICE)
    commits = [history.make_commit(number) for number in range(6)]
    commits[4] = replace(commits[4], branch="feature/tiles")
    costs = [*zip(commits, (1, 1, 1.3, 0.5, 1.3, 1), strict=True), (replace(commits[1], dirty=True), 1.3)]
    found = [
        history.make_comparison(
            run,
            {"torch": n * 2e-7 * width, "mine": n * 1e-7 * width * cost, "draft": "wrong"},
            {"n": n, "dtype": dtype},
            commit=commit,
            noise="waited for a core" * (commit == commits[3]),
            bytes=n * n * width,
        )
        for commit, cost in reversed(costs)
        for dtype, width in (("fp32", 2), ("bf16", 1))
        for n in (256, 1024, 4096)
    ]
    slow = {"torch": 1.0, "mine": 9.0}
    found.append(history.make_comparison(other, slow))
    found.append(history.make_comparison(run, slow, options={"pass": "backward", "cache": "warm"}))
    found.append(history.make_comparison(run, slow, options={"pass": "forward", "cache": "cold"}))
    store.ingest(Batch([run, other], comparisons=found))
    return max(store.benchmarks.series(), key=lambda series: series.comparisons)


def fill_markup_benchmark(store):
    """Two commits of a benchmark in which every name, branch, value and message is MARKUP, with a step between them."""
    run = history.make_run(Device("cpu", MARKUP, MARKUP, 1))
    found = [
        history.make_comparison(
            run,
            {"torch": 1e-3, MARKUP: 1e-3 * (1 + number), f"{MARKUP}!": "crash"},
            {"n": n, MARKUP: value, "candidate": 1, "time_us": "x"},
            benchmark=MARKUP,
            commit=history.make_commit(number, branch=MARKUP),
            options={MARKUP: MARKUP},
        )
        for number in range(2)
        for value in (MARKUP, "a/b")
        for n in (1, 2)
    ]
    store.ingest(Batch([run], comparisons=found))
    return next(series for series in store.benchmarks.series() if series.benchmark == MARKUP)
