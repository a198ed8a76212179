"""Input that would exhaust memory is refused with its limit named, in little memory and before torch is loaded."""

import gzip
import subprocess
import sys

import pytest

MANY = list(range(1, 1001))
ALIASES = "\n".join(["l0: &l0 x", *(f"l{i + 1}: &l{i + 1} [{', '.join([f'*l{i}'] * 10)}]" for i in range(10))])
HEADER = b"a,status,time_ms\n"
CASES = {
    "key.toml": lambda: "a" + ".a" * 60_000 + "=1",
    "quoted-key.toml": lambda: '"a"' + " . 'a'" * 30_000 + "=1",
    "header.toml": lambda: "[[a" + ".a" * 60_000 + "]]",
    "inline.toml": lambda: 'x = {s = """a"""", a' + ".a" * 60_000 + "=1}",
    "nested.toml": lambda: "a=" + "{a=[\n" * 40_000,
    "hex.toml": lambda: "seed = 0x" + "f" * 200_000,
    "aliases.yaml": lambda: ALIASES,
    "text.yaml": lambda: f"a: &a '{'1,' * 50_000}'\nsweeps: [{'{axes: {batch: *a}},' * 5000}]",
    "grid.yaml": lambda: f"kernel: rope\naxes: {{seq_len: {MANY}, batch: {MANY}, heads: {MANY}}}",
    "sweeps.yaml": lambda: f"kernel: rope\naxes: {{batch: {list(range(1, 20_000))}}}\nsweeps: [{'{},' * 20_000}]",
    "deep.json": lambda: "[" * 1_000_000,
    "wide.json": lambda: "[" + "[]," * 2_000_000 + "[]]",
    "bomb.csv": lambda: gzip.compress(bytes(2**24), 1, mtime=0) * 100,
    "rows.csv": lambda: gzip.compress(HEADER + b"\n" * 2**24, 1, mtime=0),
    "cells.csv": lambda: gzip.compress(HEADER + b"," * 2**24, 1, mtime=0),
}
# VmHWM, because ru_maxrss is inherited from the test's own process.
PROGRAM = """
import atexit, sys
from fusetune.cli import main
peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print("torch" in sys.modules, peak()))
main()
"""


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused(tmp_path, name):
    content = CASES[name]()
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    words = ["replay"] if name.endswith(".csv") else ["run", "--dry-run", *["--model"] * name.endswith(".json")]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *words, name], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "limit" in done.stderr, done.stderr[-2000:]
    torch, kilobytes = done.stdout.split()
    assert torch == "False" and int(kilobytes) < 500_000


def test_a_grid_that_flags_cut_down_is_planned(call, tmp_path):
    (tmp_path / "grid.yaml").write_text(CASES["grid.yaml"]())
    assert "1 problem" in call("tune", "run", "grid.yaml", "--seq-len=8", "--batch=1", "--HEADS=2", "--dry-run")
