"""Can a sweep's verdict be trusted? Each row comes from real sweeps on this machine's CPU.

python benchmarks/trust.py              about five minutes on a quiet machine
python benchmarks/trust.py --only busy quiet overhead --against CHECKOUT     noise, in about three more
python benchmarks/trust.py --smoke      only shows that it runs; its figures mean nothing
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

import fusetune_kernels as fk
from fusetune.aot.worker import PrecompilingWorker
from fusetune.plan import Job
from fusetune.select import Comparisons, build_table
from fusetune.store import open_store
from fusetune.sweep.outcomes import DEFAULT_TRIALS, Outcome, Settings, Silent
from fusetune.sweep.sweep import Sweep
from fusetune_core.lookup import Index
from fusetune_core.table import Table
from fusetune_core.types import Config, Problem
from fusetune_kernels.registry import find_kernel

CONFIGS = 20
PLANTED = f"{Path(__file__).resolve()}:planted"
Row = tuple[str, str, str]  # case, target, result

NEIGHBOUR = """
import os, random, sys, time
draw, block, parent = random.Random(sys.argv[1]), bytearray(32 << 20), os.getppid()
while os.getppid() == parent:
    until = time.monotonic() + draw.uniform(0.02, 0.3)
    while time.monotonic() < until:
        bytes(block)
    time.sleep(draw.uniform(0.02, 0.3))
"""
ROPE_COPY = """
import dataclasses, pathlib
from fusetune_kernels.registry import find_kernel
copy = dataclasses.replace(find_kernel("rope"), name="rope_copy", sources=(pathlib.Path(__file__),))
"""


def _prepare(problem: Problem, params: dict, x: torch.Tensor):
    passes = 100 if params["index"] == problem["fast"] else 110

    def launch(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        for _ in range(passes):
            torch.add(x, x, out=out)
        return out

    return launch


# Every config does the same work 110 times, except the one numbered `fast`, which does it 100 times.
planted = fk.Kernel(
    name="planted",
    axes=(fk.Axis("fast", -1, "option"),),
    make_inputs=lambda problem, device: (torch.randn(2048, device=device),),
    reference=lambda problem, x: 2 * x,
    implementations=(
        fk.Implementation("loop", _prepare, lambda *_: fk.Space({"index": range(CONFIGS)}), lambda *_: {"index": 0}),
    ),
    bytes=lambda problem: 8 * 2048,
    flops=lambda problem: 2048,
    sources=(Path(__file__),),
)


def sweep(
    worker: PrecompilingWorker, reference: str, problems: Sequence[Problem], db: Path, settings: Settings
) -> list[Outcome]:
    with open_store(db, create=True) as store:
        report = Sweep([Job(reference, each) for each in problems], [worker], store, settings, Silent()).run()
    if report.interrupted or len(report.having("tuned")) < len(problems):
        sys.exit(f"a sweep did not finish: {report.error or [each.reason for each in report.outcomes]}")
    return report.outcomes


def later(
    worker: PrecompilingWorker, reference: str, problem: Problem, config: Config, other: Config
) -> tuple[float, float]:
    """A config's seconds and its speed-up over another, from a round that had no part in choosing either."""
    comparisons = Comparisons(worker.round(reference, problem, [config, other], "later"))
    return comparisons.times[config].value, comparisons.speedup(config, other).value


def identical(worker: PrecompilingWorker, folder: Path, sweeps: int) -> Iterator[Row]:
    false = 0
    for seed in range(sweeps):
        [outcome] = sweep(worker, PLANTED, [planted.problem({})], folder / f"same-{seed}.db", Settings(seed=seed))
        false += outcome.decision.winner != outcome.study.default
    yield f"{CONFIGS} identical configs: a winner is declared over the default", "at most 5%", share(false, sweeps)


def true_gain(worker: PrecompilingWorker, folder: Path, sweeps: int) -> Iterator[Row]:
    found = gain_covered = time_covered = 0
    with neighbours():
        for seed in range(sweeps):
            fast = 1 + seed % (CONFIGS - 1)
            problem = planted.problem({"fast": fast})
            [outcome] = sweep(worker, PLANTED, [problem], folder / f"gain-{seed}.db", Settings(seed=seed))
            decision = outcome.decision
            if decision.winner.params["index"] == fast:
                seconds, gain = later(worker, PLANTED, problem, decision.winner, outcome.study.default)
                found += 1
                gain_covered += decision.over_default.low <= gain <= decision.over_default.high
                time_covered += decision.time.low <= seconds <= decision.time.high
    yield f"one of {CONFIGS} is 10% faster, beside noisy neighbours: it wins", "at least 90%", share(found, sweeps)
    yield "its speed-up's interval covers a later measurement", "", share(gain_covered, found)
    yield "its time's interval covers a later measurement", "", share(time_covered, found)


@contextlib.contextmanager
def neighbours() -> Iterator[None]:
    """One process for each core, copying memory in random bursts for half of the time."""
    started = [subprocess.Popen([sys.executable, "-c", NEIGHBOUR, str(n)]) for n in range(os.cpu_count() or 1)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def recovery(folder: Path, points: Sequence[dict], trials: int) -> Iterator[Row]:
    """RoPE under another name, so that its source hash can change. The edit leaves its speed as it was."""
    source, db = folder / "rope_copy.py", folder / "recovery.db"
    reference, passes = f"{source}:copy", []
    for text in (ROPE_COPY, ROPE_COPY + "EDITED = True\n"):
        source.write_text(text)
        with PrecompilingWorker("cpu") as worker:
            problems = [find_kernel(reference).problem(point) for point in points]
            passes.append(sweep(worker, reference, problems, db, Settings(trials)))
            gains = [
                later(worker, reference, old.problem, old.decision.winner, new.decision.winner)[1]
                for old, new in zip(passes[0], passes[-1], strict=True)
                if len(passes) > 1
            ]
    with open_store(db) as store:
        before, after = (sum(len(store.trials(each.study)) for each in outcomes) for outcomes in passes)
    yield "RoPE's source hash changes: search trials to recover", "a fifth", share(after, before)
    yield "the recovered winners' time over the old winners'", "", f"{statistics.geometric_mean(gains):.3f}×"


def leave_one_out(worker: PrecompilingWorker, folder: Path, points: Sequence[dict], trials: int) -> Iterator[Row]:
    """Each problem's own winner against the config that lookup gives when its entry is taken out of the table."""
    rope, db, regrets = find_kernel("rope"), folder / "regret.db", []
    sweep(worker, "rope", [rope.problem(point) for point in points], db, Settings(trials))
    with open_store(db) as store:
        entries = build_table(store).entries
    for entry in entries:
        problem, rest = entry.problem, Index(Table(other for other in entries if other is not entry), entry.device)
        lender = rest.find(problem, partial(rope.accepts, problem, entry.device))
        lent = lender.config if lender else rope.default(problem, entry.device)
        regrets.append(0.0 if lent == entry.config else later(worker, "rope", problem, entry.config, lent)[1] - 1)
    result = f"{statistics.median(regrets):.1%} (worst {max(regrets):.1%}, {len(regrets)} shapes)"
    yield "a RoPE shape is left out of the table: median regret", "within 5%", result


def share(part: int, whole: int) -> str:
    return f"{part} of {whole}" + (f" ({part / whole:.0%})" if whole else "")


def rope_points(lengths: Sequence[int], layouts: Sequence[str]) -> list[dict]:
    return [{"seq_len": n, "batch": 2, "heads": 16, "transpose": t} for t, n in itertools.product(layouts, lengths)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument(
        "--only", nargs="+", choices=("identical", "gain", "recovery", "regret", "busy", "quiet", "overhead")
    )
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="the release that `overhead` compares with")
    options = parser.parse_args()
    import trust_busy  # a worker loads this file for its kernel, perhaps without this folder on its path

    smoke, trials = options.smoke, 5 if options.smoke else DEFAULT_TRIALS
    changed = rope_points([8], ["none"]) if smoke else rope_points([64, 512], ["none", "2-3"])
    ladder = rope_points([8, 16], ["none"]) if smoke else rope_points([4, 16, 64, 128, 256, 512, 1024], ["none", "0-1"])
    with tempfile.TemporaryDirectory() as name, PrecompilingWorker("cpu") as worker:
        cases = {
            "identical": identical(worker, Path(name), 1 if smoke else 100),
            "gain": true_gain(worker, Path(name), 1 if smoke else 30),
            "recovery": recovery(Path(name), changed, trials),
            "regret": leave_one_out(worker, Path(name), ladder, trials),
            "busy": trust_busy.busy(worker, smoke),
            "quiet": trust_busy.quiet(worker, smoke),
            "overhead": trust_busy.overhead(options.against, smoke),
        }
        print(f"On {worker.device}:\n\n| case | target | result |\n|---|---|---|")
        for row in itertools.chain.from_iterable(cases[case] for case in options.only or cases):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
