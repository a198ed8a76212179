"""Loading a table and looking a problem up in it, at full size and at a tenth of it.

    python benchmarks/tables.py

Each load runs in a new process. Its memory is how far the load raises that process's peak.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fusetune_core.lookup import Index
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config, Device, Environment, Problem

DEVICE = Device("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 132)
LOAD = """
import json, re, sys, time, fusetune_kernels as fk
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
before, started = peak(), time.perf_counter()
try: fk.load_configs(sys.argv[1])
except ValueError as error: print(error, file=sys.stderr)
print(json.dumps([time.perf_counter() - started, peak() - before]))
"""


def problem(family: int, seq_len: int, batch: int) -> Problem:
    sizes = {"seq_len": seq_len, "batch": batch, "heads": 32, "head_dim": 128, "rotary_fraction": 1}
    options = {"transpose": "none", "grad_layout": "dense", "output_transpose": False, "variant": f"v{family}"}
    return Problem.of("rope", "forward", "bf16", sizes, {**options, "pairs": "half", "positions": "shared"})


def table(entries: int, family_size: int) -> Table:
    environment = Environment("0123456789ab", "2.13.0", "triton 3.6.0")
    points = itertools.product(range(entries // family_size), range(1, family_size // 5 + 1), (1, 2, 4, 8, 16))
    return Table(
        Entry(
            problem(family, 16 * step, batch),
            DEVICE,
            environment,
            Config.of("triton", {"tokens": 1 << i % 5, "heads": 1 << i % 7, "steps": 1, "warps": 4, "stages": 1}),
            time_us=round(10 + i / 7, 3),
            speedup=round(1 + i % 97 / 300, 3),
        )
        for i, (family, step, batch) in enumerate(points)
    )


def lookups(size: int) -> None:
    index = Index(table(size, size), DEVICE)
    for label, offset in (("exact", 0), ("nearest", 3)):
        times = []
        for step in range(1, 51):
            wanted, started = problem(0, 16 * step + offset, 4), time.perf_counter()
            found = index.find(wanted)
            times.append(time.perf_counter() - started)
            assert found is not None and (found.problem == wanted) == (not offset)
        print(f"{label} lookup in a family of {size:,}: {statistics.median(times) * 1e6:,.1f} µs, the median of 50")


def load(label: str, path: Path) -> None:
    runs = [json.loads(subprocess.check_output([sys.executable, "-c", LOAD, path])) for _ in range(3)]
    seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
    print(f"{label} ({path.stat().st_size / 1e6:,.0f} MB): {seconds:.2f} s and {megabytes:,.0f} MB, the median of 3")


if __name__ == "__main__":
    for size in (250, 2500):
        lookups(size)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "configs.json")
        for entries in (10_000, 100_000):
            table(entries, 2500).write(file)
            load(f"loading {entries:,} entries", file)
        file.write_text('{"format":1,"entries":[' + "[]," * 60_000_000 + "[]]}")
        load("refusing a list of empty lists", file)
