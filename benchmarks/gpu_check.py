"""Checks this machine's device: the kernel tests, then a short sweep and the benchmark of every kernel.

Compiling takes most of a GPU node's time, so the first phase runs on all the cores: the tests, shuffled and dealt into
parts, beside a rehearsal of each benchmark that fills the compilers' caches. The benchmarks then run one at a time.
report.md is written again as each step ends, and each sweep adds to configs.json, so a stopped run keeps what it had.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDED = (
    "torch triton scipy sqlalchemy alembic typer rich yaml psutil pynvml threadpoolctl cloudpickle pytest hypothesis"
)
BENCHMARKS = ("rope", "norms", "glu", "cross_entropy", "attention", "kronecker", "launch")
ADOPTION = "adoption"  # compiles a library's 150 configs, so it gets as long again as the rest
DOCTOR_SHARE, TESTS_SHARE = 0.1, 0.5  # of the time that is left
PASSED, LATE = "passed", "OUT OF TIME"
GOAL = "goal: "  # starts the rows in which a benchmark sets a figure against its goal


class Step:
    """A running command. Its standard output goes to `log`, and the rest to a file beside it."""

    def __init__(self, arguments: Sequence[object], log: Path, **environment: str) -> None:
        self.log, command = log, [sys.executable, "-u", *map(str, arguments)]
        with open(log, "w") as out, open(log.with_suffix(".err"), "w") as err:
            self._process = subprocess.Popen(
                command, stdout=out, stderr=err, env=os.environ | environment, start_new_session=True
            )

    def wait(self, deadline: float) -> str:
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return LATE
        return f"FAILED (exit {status})" if status else PASSED

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def excerpt(self, suffix: str, lines: int) -> str:
        found = self.log.with_suffix(suffix).read_text(errors="replace").splitlines()[-lines:]
        return "\n".join(["\n````text", *found, "````\n"]) if found else ""


def finish(steps: Sequence[Step], deadline: float) -> list[str]:
    """The steps' outcomes. None of their processes outlives this call."""
    try:
        return [step.wait(deadline) for step in steps]
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):  # the first lets pytest and `tune run` print what they have
            for step in steps:
                step.send(number)
            patience = time.monotonic() + 3
            for step in steps:
                step.wait(patience)


class Report:
    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.path, self.outcomes, self._sections = folder / "report.md", dict.fromkeys(names, "not run"), ""
        self._since = time.monotonic()

    def add(self, name: str, outcome: str, text: str) -> None:
        print(f"{name}: {outcome}, in {time.monotonic() - self._since:.0f} s", flush=True)
        self.outcomes[name], self._sections, self._since = outcome, self._sections + text, time.monotonic()
        rows = "".join(f"| {step} | {result} |\n" for step, result in self.outcomes.items())
        summary = f"# Device check\n\n| step | outcome |\n|---|---|\n{rows}{self._goals()}"
        self.path.write_text(summary + self._sections, "utf-8")

    def _goals(self) -> str:
        """The benchmarks' verdicts in one table. A missed goal is no failure of the check."""
        start = f"| {GOAL}"
        rows = "".join(f"| {line[len(start) :]}\n" for line in self._sections.splitlines() if line.startswith(start))
        return rows and f"\n## Goals on an H100\n\n| goal | result |\n|---|---|\n{rows}"


def run_alone(report: Report, name: str, step: Step, deadline: float) -> None:
    outcome = "STOPPED"
    try:
        (outcome,) = finish([step], deadline)
    finally:
        text = (
            f"\n## Doctor\n{step.excerpt('.log', 60)}" if name == "doctor" else step.log.read_text("utf-8", "replace")
        )
        report.add(
            name, outcome, text if outcome == PASSED else f"{text}\n{name}: {outcome}\n{step.excerpt('.err', 25)}"
        )


def tally(parts: Mapping[Step, str]) -> tuple[str, str]:
    """The tests' outcome, and their failures. Running out of time is no failure, but is counted."""
    counts, failures = Counter[str](), ""
    for step, outcome in parts.items():
        lines = [
            line.split(" ", 1) for line in step.log.with_suffix(".tests").read_text("utf-8", "replace").splitlines()
        ]
        counts.update(word for word, _ in lines)
        failed = [name for word, name in lines if word == "failed"]
        if failed or outcome.startswith("FAILED"):
            counts["broken"] += not failed
            failures += "".join(f"\n- `{name}`" for name in failed[:20])
            failures += f"\n\nThe end of {step.log.name}:\n{step.excerpt('.log', 30)}{step.excerpt('.err', 10)}"
    left = counts["planned"] - counts["passed"] - counts["failed"] - counts["skipped"]
    rest = {"failed": counts["failed"], "skipped": counts["skipped"], "not reached": left}
    words = ", ".join([f"{counts['passed']} passed", *(f"{count} {word}" for word, count in rest.items() if count > 0)])
    good = counts["passed"] and not (counts["failed"] or counts["broken"])
    verdict = "STOPPED" if "STOPPED" in parts.values() else PASSED if good else "FAILED"
    return f"{verdict} ({words})", failures and f"\n## Failed tests\n{failures}"


def run_tests(report: Report, args: argparse.Namespace, benchmarks: Sequence[str], deadline: float) -> None:
    parts = []
    for part in range(args.jobs):
        log = args.out / f"tests-{part + 1}.log"
        log.with_suffix(".tests").write_text("")
        options = ["--on-device", f"--part={part + 1}/{args.jobs}", f"--outcomes={log.with_suffix('.tests')}"]
        command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", args.tests, ROOT / "tests/kernels", *options]
        parts.append(Step(command, log, OMP_NUM_THREADS="2"))
    rehearsals = [
        Step(
            [ROOT / f"benchmarks/{name}.py", "--quick", "--rehearse", f"--out={args.out}"],
            args.out / f"{name}-ahead.log",
        )
        for name in benchmarks
        if name != "launch" and args.jobs >= 4
    ]
    outcomes = ["STOPPED"] * len(parts)
    try:
        outcomes = finish([*parts, *rehearsals], deadline)
    finally:
        report.add("tests", *tally(dict(zip(parts, outcomes, strict=False))))


def affordable_jobs() -> int:
    """A process holds about 2 GB here and half a GB on the card."""
    import psutil

    return max(min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // (3 << 30), 12), 1)


def missing_packages() -> list[str]:
    """Numba is needed only where the CPU is the device to check."""
    missing = [name for name in (*NEEDED.split(), "numba") if importlib.util.find_spec(name) is None]
    if "numba" in missing and "torch" not in missing and importlib.import_module("torch").cuda.device_count():
        missing.remove("numba")
    return missing


def first_card() -> dict[str, str]:
    """The variables that hide every GPU but the one that is checked. Whether the others are busy does not matter."""
    name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    return {name: os.environ.get(name, "0").partition(",")[0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check"))
    parser.add_argument(
        "--minutes", type=float, default=7.7, help="the limit for the run; `adoption` gets as much again"
    )
    every = [*BENCHMARKS, *[ADOPTION] * bool(importlib.util.find_spec("fla"))]
    parser.add_argument("--kernels", default=",".join(every), help="the benchmarks to run")
    parser.add_argument("--tests", default="", help="a pytest -k expression that narrows the kernel tests")
    parser.add_argument("--jobs", type=int, help="processes for the tests; one a core, up to 12, unless given")
    parser.add_argument("--ready", action="store_true", help="only say whether this Python has the packages")
    args = parser.parse_args()
    if missing := missing_packages():
        print(f"{sys.executable} lacks {', '.join(missing)}")
    if missing or args.ready:
        return 2 if missing else 0
    if unknown := set(benchmarks := args.kernels.split(",")) - set(every):
        parser.error(f"unknown benchmark {unknown.pop()!r}: choose from {', '.join(every)}")
    adopting, benchmarks = [ADOPTION] * (ADOPTION in benchmarks), [name for name in benchmarks if name != ADOPTION]
    args.jobs = affordable_jobs() if args.jobs is None else args.jobs
    if args.jobs < 1 or not args.minutes > 0:
        parser.error("--jobs and --minutes must be above 0")

    args.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report, end = Report(args.out, ["doctor", "tests", *benchmarks, *adopting]), time.monotonic() + 60 * args.minutes

    def after(share: float) -> float:
        return time.monotonic() + share * (end - time.monotonic())

    try:
        doctor = Step(["-m", "fusetune", "doctor"], args.out / "doctor.log", **first_card())
        run_alone(report, "doctor", doctor, after(DOCTOR_SHARE))
        run_tests(report, args, benchmarks, after(TESTS_SHARE))
        for done, name in enumerate(benchmarks):
            left = len([later for later in benchmarks[done:] if later != "launch"])
            seconds = after(1 / (left + 0.25) if left else 1) - time.monotonic()
            tuning = [f"--out={args.out}", f"--budget={max(seconds / 2.5, 1):.0f}s"] * (name != "launch")
            step = Step([ROOT / f"benchmarks/{name}.py", "--quick", *tuning], args.out / f"{name}.log")
            run_alone(report, name, step, min(time.monotonic() + 1.5 * seconds, end))  # it may take from the rest
        for name in adopting:
            options = f"--out={args.out}", f"--budget={20 * args.minutes:.0f}s"
            step = Step([ROOT / "benchmarks/adoption.py", *options], args.out / f"{name}.log", **first_card())
            run_alone(report, name, step, time.monotonic() + 60 * args.minutes)
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"The report is {report.path}, and the table is {args.out / 'configs.json'}.")
    return int(not all(outcome.startswith(PASSED) for outcome in report.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
