"""trust.py's cases for a busy machine and a quiet one. Run as a script, it times sweeps for another process."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

# isort: off
# The names of release 0.1.0, since --against runs this file on another checkout's source.
from fusetune.execute.outcomes import Outcome, Settings, Silent
from fusetune.execute.sweep import Sweep
from fusetune.measure import Bench as Worker
from fusetune.plan import Job
from fusetune.select import Standings as Comparisons

# isort: on
from fusetune.store import open_store
from fusetune_core.records import Round
from fusetune_kernels.registry import find_kernel

Row = tuple[str, str, str]  # case, target, result

POINTS = (
    ("layer_norm", {"seq_len": 32, "hidden_size": 256}),
    ("rope", {"seq_len": 256, "batch": 2, "heads": 16}),
    ("attention", {"seq_len": 128, "batch": 1, "heads": 4}),
)
TRIALS = 6
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


def sweep(worker: Worker, smoke: bool) -> tuple[list[Outcome], list[Round], float]:
    """A sweep into a new database, with its rounds and its seconds. The same configs are tried every time."""
    jobs = [Job(name, find_kernel(name).problem(point)) for name, point in POINTS[: 1 if smoke else None]]
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder, "sweep.db"), create=True) as store:
        began = time.perf_counter()
        report = Sweep(jobs, [worker], store, Settings(2 if smoke else TRIALS, "random"), Silent()).run()
        seconds = time.perf_counter() - began
        if len(report.having("tuned")) < len(jobs):
            sys.exit(f"a sweep did not finish: {report.error or [each.reason for each in report.outcomes]}")
        return report.outcomes, [each for o in report.outcomes for each in store.rounds(o.study)], seconds


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    started = []
    try:
        for core in os.sched_getaffinity(0):
            started.append(subprocess.Popen([sys.executable, "-c", SPIN]))
            os.sched_setaffinity(started[-1].pid, {core})
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


@contextlib.contextmanager
def one_core(worker: Worker) -> Iterator[None]:
    def hold(cores: set[int]) -> None:
        for thread in psutil.Process(worker._process._process.pid).threads():
            os.sched_setaffinity(thread.id, cores)

    hold({min(os.sched_getaffinity(0))})
    try:
        yield
    finally:
        hold(os.sched_getaffinity(0))


def errors(worker: Worker, outcome: Outcome) -> list[float]:
    """How many times too high or too low each of its speed-ups is, by a round on the quiet machine."""
    problem, decision, default = outcome.problem, outcome.decision, outcome.study.default
    baselines = find_kernel(problem.kernel).baselines(problem, worker.device)
    for _ in range(5):
        if not (round_ := worker.round(problem.kernel, problem, [decision.winner, default, *baselines], "")).noise:
            break
    else:
        sys.exit(f"this case needs a quiet machine to compare with, and {round_.noise}")
    comparisons = Comparisons(round_)
    best_torch = comparisons.fastest([config for config in baselines if config in comparisons.times])
    claims = ((decision.over_default, default), (decision.over_torch, best_torch))
    ratios = [claim.value / comparisons.speedup(decision.winner, over).value for claim, over in claims if claim]
    return [max(ratio, 1 / ratio) for ratio in ratios]


def busy(worker: Worker, smoke: bool) -> Iterator[Row]:
    sweep(worker, smoke)  # compiles
    *_, usual = sweep(worker, smoke)
    loads = {"a busy process on every core": busy_cores, "all the threads held on one core": lambda: one_core(worker)}
    for case, load in loads.items():
        with load():
            sweeps = [sweep(worker, smoke) for _ in range(1 if smoke else 2)]
        outcomes = [outcome for found, _, _ in sweeps for outcome in found]
        off = [error for outcome in outcomes if not outcome.noise for error in errors(worker, outcome)]
        flagged = f"{sum(bool(outcome.noise) for outcome in outcomes)} of {len(outcomes)} flagged"
        result = f"{max(off):.2f}× ({flagged})" if off else flagged
        yield f"{case}: the worst unflagged speed-up, from its quiet value", "at most 1.5×", result
        yield "that sweep's time over a quiet one's", "", f"{statistics.mean(s for *_, s in sweeps) / usual:.1f}×"


def quiet(worker: Worker, smoke: bool) -> Iterator[Row]:
    rounds = [each for _ in range(1 if smoke else 14) for each in sweep(worker, smoke)[1]]
    flagged = sum(bool(each.noise) for each in rounds)
    yield "a quiet machine: rounds that are flagged", "at most 1 in 20", f"{flagged} of {len(rounds)}"


def overhead(checkout: Path | None, smoke: bool) -> Iterator[Row]:
    """A process for each checkout, which take turns to sweep."""
    case, target = "a quiet machine: a sweep's time over the other checkout's", "at most 1.05×"
    if checkout is None:
        yield case, target, "not measured: give --against CHECKOUT"
        return
    if not (checkout / "tuner/fusetune").is_dir():
        sys.exit(f"{checkout} is not a checkout of fusetune")
    with contextlib.ExitStack() as stack:
        sweepers = [stack.enter_context(_sweeper(root, smoke)) for root in (Path(__file__).parents[1], checkout)]
        ratios = []
        for turn in range(2 if smoke else 10):
            seconds = {}
            for sweeper in sweepers[:: -1 if turn % 2 else 1]:
                print(file=sweeper.stdin, flush=True)
                seconds[sweeper] = float(sweeper.stdout.readline() or sys.exit("a checkout could not sweep"))
            ratios.append(seconds[sweepers[0]] / seconds[sweepers[1]])
    del ratios[0]  # it compiled
    yield case, target, f"{statistics.median(ratios):.3f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def _sweeper(root: Path, smoke: bool) -> subprocess.Popen[str]:
    path = os.pathsep.join(str(root.resolve() / name) for name in ("kernels", "tuner", "server", "dashboards"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, __file__, *["--smoke"] * smoke], env=os.environ | {"PYTHONPATH": path}, **pipes
    )


def _serve(words: Sequence[str]) -> None:
    with Worker("cpu") as worker:
        for _ in sys.stdin:
            print(sweep(worker, "--smoke" in words)[2], flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1:])
