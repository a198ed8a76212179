"""`tune bench`, in a real repository."""

import json
import subprocess
import sys

import pytest
import torch

from fusetune.cli import main
from fusetune.store import open_store
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.devices import describe_device

SCRIPT = """
import time, torch, fusetune

def after(seconds):
    return lambda x: time.sleep(seconds) or x + 1

def inputs(n, dtype, device):
    return torch.ones(n, dtype=dtype, device=device)

print("from the script")
sleeps = fusetune.bench({{"first": after(0.004), "mine": after({})}}, inputs, {{"n": [4, 8]}})

def bench_other():
    fusetune.bench({{"only": after(0.02)}}, lambda m: torch.ones(m), {{"m": [1]}})
"""


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["tune", "bench", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, out + err
        return err if status == 2 else out

    return run


def git(*words):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_results_are_kept_by_commit_and_a_regression_exits_with_1(tune, tmp_path):
    script = tmp_path / "b.py"
    script.write_text(SCRIPT.format(0.004), "utf-8-sig", newline="\r\n")
    git("init", "-b", "trunk"), git("add", "b.py"), git("commit", "-m", "one")
    rows = json.loads(tune("b.py:sleeps", "--n", "16", "--json"))
    assert [(row["benchmark"], row["candidate"], row["n"]) for row in rows] == [
        ("b:sleeps", name, 16) for name in ("first", "mine")
    ]

    script.write_text(SCRIPT.format(0.04))
    printed = tune("b.py", "--n", "16", "--against", "trunk", "-o", "out.md", status=1)
    assert "mine at n=16: regressed" in printed
    assert "- mine at n=16: regressed" in (tmp_path / "out.md").read_text("utf-8")
    with open_store("fusetune.db") as store:
        commits = [each.commit for each, _ in store.benchmarks.at_commit(git("rev-parse", "HEAD"))]
    assert sorted((each.branch, each.dirty) for each in commits) == [("trunk", False), ("trunk", True)]

    script.write_text(SCRIPT.format(0.0001))
    git("commit", "-am", "two")
    assert "has no results for HEAD" in tune("b.py", "--against", "HEAD", status=2)
    rows = json.loads(tune("b.py", "--n=16", "--against", "HEAD~1", "--json"))
    assert rows[0]["change"] == "same"
    assert rows[1]["change"] in ("same", "improved")
    assert "git knows no commit '--help'" in tune("b.py", "--against=--help", status=2)


def test_a_function_is_called_by_its_name(tune, tmp_path):
    (tmp_path / "b.py").write_text(SCRIPT.format(0))
    header, line = tune("b.py:bench_other", "--format", "csv").splitlines()
    assert header.startswith("benchmark,candidate,m,dtype,status,time_us,")
    assert line.startswith("b:bench_other,only,1,fp32,ok,")


def test_two_calls_of_one_name_are_told_apart(tune, tmp_path):
    (tmp_path / "b.py").write_text("import fusetune\nfor _ in 'ab': fusetune.bench({'a': abs}, lambda n: n, {'n': 1})")
    assert "It has: b (n); b #2 (n)" in tune("b.py:other", status=2)


def test_a_kernel_is_compared_with_pytorch_and_its_tuned_config(tune):
    kernel, device = find_kernel("glu"), describe_device(torch.device("cpu"))
    problem = kernel.problem({"seq_len": 2, "intermediate_size": 64})
    tuned = Config.of("numba", kernel.default(problem, device).params | {"prefetch": False})
    Table([Entry(problem, device, kernel.environment(device), tuned)]).write("t.json")
    flags = "--kernel glu --seq-len 2 --intermediate-size 64 --pass forward --dtype bf16 --configs t.json --json"
    rows = json.loads(tune(*flags.split()))
    assert [(row["candidate"], row["status"]) for row in rows] == [(n, "ok") for n in ("PyTorch", "default", "tuned")]
    assert rows[2]["message"] == str(tuned)
    assert rows[1]["time_us"] != rows[2]["time_us"]
    assert all(row["peak_bytes"] >= 256 and row["gb_per_s"] for row in rows)


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ("", "", "name a file"),
        ("", "absent.py", "there is no file absent.py"),
        ("def (", "b.py", "cannot read b.py as Python"),
        ("x = 1", "b.py", "does not call fusetune.bench"),
        ("\n1 / 0", "b.py", "ZeroDivisionError: division by zero (b.py, line 2)"),
        (SCRIPT.format(0), "b.py:other", "has the name other. It has: b:sleeps (n)"),
        (SCRIPT.format(0), "b.py --size 3", "has an axis size"),
        (SCRIPT.format(0), "b.py --n many", "--n takes values like 4, not 'many'"),
        (SCRIPT.format(0), "b.py --against main", "needs a git repository"),
        (SCRIPT.format(0), "b.py -o b.py", "would be overwritten"),
    ],
    ids=lambda each: each[:20],
)
def test_bad_input_is_named(tune, tmp_path, text, words, cause):
    (tmp_path / "b.py").write_text(text)
    assert cause in tune(*words.split(), status=2)
