"""What counts as a change between two commits: in the code, and in made-up samples."""

import runpy
import sys

import numpy as np
import pytest

from fusetune.microbench.code import code_hash
from fusetune.select.benchmarks import changes, rows_of, standing
from fusetune_core.records import CODE, NOISY, Comparison, Run, Trial
from fusetune_core.types import Config, Device

RUN = Run(Device("cpu", "chip", "x86", 2), "host")


def measured(seed, yardstick=1.0, noise="", **candidates):
    """Each candidate is its code and its time, or a status. The machine drifts within the round."""
    random = np.random.default_rng(seed)
    drift = random.uniform(0.9, 1.1, 100)

    def samples(seconds):
        return tuple(seconds * drift * random.lognormal(0, 0.05, 100))

    def trial(name, code, result):
        how = (result, ()) if isinstance(result, str) else ("ok", samples(result))
        return Trial(RUN.id, Config(name), *how, notes={CODE: code, NOISY: noise})

    trials = tuple(trial(name, *each) for name, each in candidates.items())
    return Comparison(RUN.id, "b", {"n": 1}, {}, trials, yardstick=samples(yardstick))


def verdicts(before, after):
    return [change.verdict for change in changes(before, after)]


def test_identical_candidates_tie_and_a_tenth_more_work_is_caught_whatever_the_machines_speed():
    ties = caught = alarms = 0
    for seed in range(40):
        before = measured(seed, a=("a", 1), b=("b", 1))
        ties += rows_of(before, RUN)[1]["verdict"] == "tie"
        caught += verdicts(before, measured(seed + 100, 0.6, a=("a", 0.6), b=("c", 0.66))) == ["same", "regressed"]
        alarms += verdicts(before, measured(seed + 200, 1.7, a=("a", 1.7), b=("c", 1.7))) != ["same", "same"]
    assert (ties >= 38, caught >= 38, alarms) == (True, True, 0)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ({"a": ("new", 1.3), "b": ("b", 1)}, ["regressed", "same"]),
        ({"a": ("new", 0.5), "b": ("b", 1)}, ["improved", "same"]),
        ({"a": ("new", 1.3), "b": ("new", 1.3)}, ["regressed", "regressed"]),
        ({"a": ("new", 1.3), "b": ("new", 1.3), "yardstick": 1.3}, ["same", "same"]),
        ({"a": ("new", 1), "b": ("new", 1), "yardstick": 0.6}, ["same", "same"]),
        ({"a": ("a", 1), "b": ("b", "wrong"), "c": ("c", 1)}, ["same", "regressed", "new"]),
        ({"a": ("a", 1), "b": ("new", 2), "noise": "busy"}, ["same", "cannot tell"]),
    ],
)
def test_the_verdicts(after, expected):
    assert verdicts(measured(0, a=("a", 1), b=("b", 1)), measured(1, **after)) == expected


def test_code_that_could_not_be_read_never_sets_the_scale():
    assert verdicts(measured(0, a=("", 1)), measured(1, a=("", 2))) == ["regressed"]


def test_a_quiet_result_stands_over_a_later_noisy_one():
    quiet, noisy = measured(0, a=("a", 1)), measured(1, noise="busy", a=("a", 1))
    assert list(standing([noisy, quiet]).values()) == [quiet]


SCRIPT = """
import os, library
SPEED = float(os.environ.get("SPEED", 1))
COUNT = 2

def helper(x):
    return x * COUNT * SPEED  # a comment

def scaled(by):
    return lambda x: x * by

candidates = {"a": lambda x: helper(x), "b": lambda x: x + 3, "c": scaled(4), "d": lambda x: library.f(x)}
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("  # a comment", "\n\n", ""),
        ("x + 3", "x + 30", "b"),
        ("COUNT = 2", "COUNT = 3", "a"),
        ("x * COUNT", "x + COUNT", "a"),
        ("scaled(4)", "scaled(5)", "c"),
        ("return -x", "return x", "d"),
    ],
)
def test_a_candidates_hash_changes_with_the_code_that_it_reaches(old, new, changed, tmp_path, monkeypatch):
    def hashes(folder, edit, speed):
        (tmp_path / folder / "src").mkdir(parents=True)
        (tmp_path / folder / "src/library.py").write_text(edit("def f(x):\n    return -x\n"))
        (tmp_path / folder / "script.py").write_text(edit(SCRIPT))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path / folder / "src")
            patch.setenv("SPEED", speed)
            found = runpy.run_path(str(tmp_path / folder / "script.py"))["candidates"]
            result = {name: code_hash(function) for name, function in found.items()}
        del sys.modules["library"]
        return result

    before, after = hashes("one", str, "1"), hashes("two", lambda text: text.replace(old, new), "2")
    assert "".join(name for name in before if before[name] != after[name]) == changed
