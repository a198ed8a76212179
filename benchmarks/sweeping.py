"""A benchmark's options, and tuning its problems through the command line, as a user would."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from device import DEVICE

from fusetune.cli.streams import print_in_any_locale
from fusetune.measure import heap
from fusetune.select import build_table
from fusetune.store import open_store
from fusetune_core.table import Table
from fusetune_core.types import Problem
from fusetune_kernels.runtime.devices import describe_device


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the database and the table")
    parser.add_argument("--quick", action="store_true", help="a few cases and few trials")
    parser.add_argument("--budget", help="the most time to spend tuning, such as 30s")
    parser.add_argument("--only", default="", help="run only the cases whose label holds this text")
    parser.add_argument("--rehearse", action="store_true", help="only fill the compilers' caches, and time nothing")
    print_in_any_locale()
    heap.settle()  # as in a long job; else a contender's page faults depend on which ran before it
    return parser.parse_args()


def _tune_command(args: argparse.Namespace, *words: str) -> int:
    command = [sys.executable, "-m", "fusetune", *words, f"--db={args.out / 'fusetune.db'}"]
    return subprocess.run(command, stdout=sys.stderr).returncode


def _spec(problems: Iterable[Problem], args: argparse.Namespace) -> str:
    sweeps = [{"kernel": p.kernel, "axes": {k: [v] for k, v in p.axes.items()}} for p in dict.fromkeys(problems)]
    args.out.mkdir(parents=True, exist_ok=True)
    spec = args.out / f"{Path(sys.argv[0]).stem}.yaml"
    spec.write_text(json.dumps({"sweeps": sweeps}))
    return str(spec)


def _has_winner(db: Path) -> bool:
    with open_store(str(db)) as store:
        return bool(build_table(store).entries)


def tune(problems: Iterable[Problem], args: argparse.Namespace, trials: int) -> Path:
    """Returns the exported table. A second run reuses the trials."""
    table, budget = args.out / "configs.json", [f"--budget={args.budget}"] if args.budget else []
    limits = [f"--trials={trials}", *budget, "--force"]  # this process only waits, but holds a context on the same GPU
    if status := _tune_command(args, "run", _spec(problems, args), f"--device={DEVICE}", *limits):
        raise SystemExit(f"`tune run` exited with {status}")
    if not _has_winner(args.out / "fusetune.db"):
        print("No problem has a winner yet, so the table is empty and the defaults are timed.", file=sys.stderr)
        Table().write(table)
    elif status := _tune_command(args, "export", "-o", str(table)):
        raise SystemExit(f"`tune export` exited with {status}")
    return table


def compile_ahead(problems: Iterable[Problem], args: argparse.Namespace, trials: int) -> None:
    if DEVICE.type == "cuda":
        target = f"--target={describe_device(DEVICE).arch}"
        _tune_command(args, "compile", _spec(problems, args), target, f"--trials={trials}", "--jobs=2")
