"""Can `fusetune.bench` be trusted? Its false claims, missed regressions, start-up time and repeatability.

python benchmarks/microbench.py [identical] [regression] [start] [spread]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.benchmark import Timer

import fusetune

SCRIPT = """
import fusetune

def products(x, count):
    for _ in range(count):
        y = x @ x
    return y

def inputs(n, dtype, device):
    import torch
    return (torch.randn(n, n, dtype=dtype, device=device),)

result = fusetune.bench({{{}}}, inputs, axes={{"n": {}}})
"""
REPEATS = 20


def inputs(repeat: int, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor]:
    return (torch.randn(1024, 1024, dtype=dtype, device=device),)


def fused(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def unfused(x: torch.Tensor) -> torch.Tensor:
    e = x.exp()
    return e / e.sum(-1, keepdim=True)


def identical() -> str:
    rows = fusetune.bench({"a": fused, "b": fused}, inputs, {"repeat": range(100)}).rows[1::2]
    claimed, noisy = sum(row["verdict"] != "tie" for row in rows), sum(row["noisy"] for row in rows)
    return f"a difference was claimed in {claimed} of 100, and {noisy} were noisy. The target is at most 5"


def regression() -> str:
    """Each try is a new repository and two new processes. The control changes the code, but not the work."""
    exits: dict[str, list[int]] = {"11": [], "5 + 5": []}
    for _ in range(10):
        with tempfile.TemporaryDirectory() as folder:

            def run(count: str, *flags: str, folder: str = folder) -> int:
                candidates = f'"first": lambda x: products(x, 10), "mine": lambda x: products(x, {count})'
                Path(folder, "b.py").write_text(SCRIPT.format(candidates, [192]))
                for step in ("init", "add b.py", "-c user.name=b -c user.email=b@example.invalid commit -m b"):
                    subprocess.run(["git", *step.split()], cwd=folder, check=True, capture_output=True)
                command = [sys.executable, "-m", "fusetune", "bench", "b.py", "--db", "b.db", *flags]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                if done.returncode not in (0, 1) or (flags and "Against" not in done.stdout):
                    raise SystemExit(done.stderr)
                return done.returncode

            run("10")
            for back, (count, found) in enumerate(exits.items(), 1):
                found.append(run(count, "--against", f"HEAD~{back}"))
    caught, alarms = map(sum, exits.values())
    return f"10% more work was caught {caught} times in 10, and equal work {alarms} times. The target is 9"


def start() -> str:
    with tempfile.TemporaryDirectory() as folder:
        candidates = ", ".join(f'"{count}": lambda x: products(x, {count})' for count in (8, 9, 10, 11))
        Path(folder, "b.py").write_text(SCRIPT.format(candidates, [192, 224]))
        started = time.monotonic()
        subprocess.run([sys.executable, "b.py"], cwd=folder, check=True)
    return f"four candidates at two sizes took {time.monotonic() - started:.1f} s. The target is 15 s"


def spread() -> str:
    """The two take turns, five repeats at a time. The peer's time includes all that ours spends on starting."""
    ours, theirs, (x,) = [], [], inputs(0, torch.float32, torch.device("cpu"))
    for _ in range(REPEATS // 5):
        started = time.monotonic()
        result = fusetune.bench({"a": unfused, "b": fused}, inputs, {"repeat": range(5)}, cache="warm", device="cpu")
        ours += [row["speedup"]["value"] for row in result.rows[1::2]]
        each = (time.monotonic() - started) / 10
        timers = [
            Timer("f(x)", globals={"f": f, "x": x}, num_threads=torch.get_num_threads()) for f in (unfused, fused)
        ]
        for _ in range(5):
            a, b = (timer.blocked_autorange(min_run_time=each).median for timer in timers)
            theirs.append(a / b)
    ours_varies, theirs_varies = (statistics.stdev(each) / statistics.mean(each) for each in (ours, theirs))
    return f"the ratio's standard deviation is {ours_varies:.1%}, and torch.utils.benchmark's is {theirs_varies:.1%}"


def main() -> None:
    sections = {each.__name__: each for each in (identical, regression, start, spread)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    for name in parser.parse_args().sections:
        print(f"{name}: {sections[name]()}.", flush=True)


if __name__ == "__main__":
    main()
