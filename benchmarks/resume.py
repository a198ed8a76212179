"""How soon does a large sweep that is 90% done measure something new? Each run is the real command.

python benchmarks/resume.py             2,500 and 250 problems; about two minutes
python benchmarks/resume.py --smoke     only shows that it runs; its figures mean nothing

The finished part of the database is made up, with 30 trials and a round for each problem. No time in it is reported.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fusetune.measure import Worker
from fusetune.store import Batch, Findings, open_store
from fusetune.sweep.outcomes import DEFAULT_TRIALS
from fusetune_core.records import Round, Run, Trial
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel

KERNEL = """
from pathlib import Path
import torch
import fusetune_kernels as fk

double = fk.Kernel(
    name="double",
    axes=(fk.Axis("n", 1024),),
    make_inputs=lambda problem, device: (torch.randn(problem["n"], device=device),),
    reference=lambda problem, x: x + x,
    implementations=(
        fk.Implementation(
            "own", lambda *_: lambda x: x * 2, lambda *_: fk.Space({"step": range(64)}), lambda *_: {"step": 0}
        ),
    ),
    bytes=lambda problem: 8 * problem["n"],
    flops=lambda problem: problem["n"],
    sources=(Path(__file__),),
)
"""


def prepare(folder: Path, count: int) -> None:
    """Writes the spec, and a database in which its first nine tenths are finished."""
    (folder / "double.py").write_text(KERNEL)
    sizes, reference = list(range(1024, 1024 + count)), f"{folder / 'double.py'}:double"
    (folder / "sweep.yaml").write_text(json.dumps({"kernel": "double.py:double", "axes": {"n": sizes}}))
    kernel, configs = find_kernel(reference), [Config.of("own", {"step": step}) for step in range(DEFAULT_TRIALS)]
    with Worker("cpu") as worker, open_store(folder / "fusetune.db", create=True) as store:
        run, findings = Run(worker.device, "made up"), []

        def timed(count: int, samples: int) -> tuple[Trial, ...]:
            return tuple(Trial(run.id, configs[at], "ok", (1e-6 * (1 + at),) * samples) for at in range(count))

        for size in sizes[: count * 9 // 10]:
            study = worker.study(reference, kernel.problem({"n": size}))
            findings.append(Findings(study, timed(DEFAULT_TRIALS, 6), [Round(run.id, timed(5, 60))], run.started))
        store.ingest(Batch([run], findings))


def resume(folder: Path, budget: int) -> tuple[float | None, int]:
    """The seconds from starting the command to its first stored trial, and the problems that got their first."""
    with open_store(folder / "fusetune.db") as store:
        known = {row.id for row in store.catalog().rows if row.trials}
    began = time.time()
    command = [sys.executable, "-m", "fusetune", "run", "sweep.yaml", "--device=cpu", f"--budget={budget}s", "--json"]
    done = subprocess.run([*command, "--db=fusetune.db"], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    with open_store(folder / "fusetune.db") as store:
        rows = [row for row in store.catalog().rows if row.updated > began]
        times = [row.trial.created - began for row in store.trial_rows([row.id for row in rows])]
    return min((each for each in times if each > 0), default=None), sum(row.id not in known for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--budget", type=int, default=12, help="seconds for each run")
    options = parser.parse_args()
    print("| problems | run | first new trial (target: within 10 s) | new problems |\n|---|---|---|---|")
    for count in (20,) if options.smoke else (2500, 250):
        with tempfile.TemporaryDirectory() as name:
            prepare(Path(name), count)
            for number in (1,) if options.smoke else (1, 2):
                first, new = resume(Path(name), options.budget)
                print(f"| {count:,} | {number} | {'none' if first is None else f'{first:.1f} s'} | {new} |", flush=True)


if __name__ == "__main__":
    main()
