"""The whole loop on a library's kernels, with the first steps' time before and after. It needs `fla-core`.

Without a GPU it records, audits and freezes in Triton's interpreter, and times nothing.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

JOB = [sys.executable, str(Path(__file__).parents[1] / "examples/fla_layer.py")]
TUNE = [sys.executable, "-m", "fusetune"]


def run(*command: object, allowed: tuple[int, ...] = (0,), **variables: str) -> str:
    done = subprocess.run(list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    if done.returncode not in allowed:
        raise SystemExit(f"{' '.join(map(str, command))} ended with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def seconds(output: str) -> str:
    found = re.search(r"took ([\d.]+) s", output)
    return found[1] if found else "not timed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/adoption"))
    parser.add_argument("--budget", default="3m", help="for the sweep")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    shapes, table, saved = args.out / "fla.jsonl", args.out / "fla.json", [args.out / f"fla-{n}.pt" for n in range(2)]
    shapes.unlink(missing_ok=True)
    on_a_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as empty_cache:
        # fla would otherwise keep Triton's choices on disk, which a new node does not have.
        os.environ.update(TRITON_CACHE_DIR=cache, FLA_CACHE_RESULTS="0", TRITON_INTERPRET=str(int(not on_a_gpu)))
        before = [seconds(run(*JOB)) for _ in range(2)] if on_a_gpu else ["not timed"] * 2
        run(*TUNE, "record", "-o", shapes, "--", *JOB, "--save", saved[0])
        audit = run(*TUNE, "audit", shapes, allowed=(0, 1))
        print(f"\n## A library's kernels\n\n````text\n{audit}````\n", flush=True)
        frozen = [*TUNE, "exec"]
        if on_a_gpu:
            sweep = run(
                *TUNE, "run", shapes, "--db", args.out / "fla.db", "--budget", args.budget, "-o", table, allowed=(0, 1)
            )
            print(f"````text\n{sweep}````\n", flush=True)
            frozen += ["--configs", table]
        after = [seconds(run(*frozen, "--", *JOB, "--save", saved[1], TRITON_CACHE_DIR=empty_cache)) for _ in range(2)]
    pairs = zip(*map(torch.load, saved), strict=True)
    error = max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs)
    print("| first steps, s | empty compile cache | warm compile cache |\n|---|---|---|")
    print(f"| `@triton.autotune` | {' | '.join(before)} |\n| `tune exec` | {' | '.join(after)} |")
    print(f"\nThe outputs and gradients of the two differ by at most {error:.2g} of their norms.")
    if not error < 0.02:
        raise SystemExit("that is more than rounding explains")


if __name__ == "__main__":
    main()
