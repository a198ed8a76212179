"""The terminal's tables: their width, noisy results, and options that some problems omit."""

import csv
import io
import itertools
import json

from fusetune.cli.problems import FIGURES, print_problems
from fusetune.cli.sweep_view import show_report
from fusetune.sweep.outcomes import Outcome, Report
from fusetune_core.types import Problem
from support.team import fill_noisy


def test_every_command_flags_a_noisy_result(tune, store, capsys):
    fill_noisy(store)
    rows = store.catalog().rows
    show_report(
        Report([Outcome(r.study.problem, r.study.device, "tuned", "", r.study, r.decision) for r in rows]),
        out_of_time=False,
    )
    for out in (capsys.readouterr().out, tune("show")):
        assert [line.split()[:3] for line in out.splitlines() if line.endswith("noisy")] == [
            ["4096", "false", "block=64"]
        ]
        assert "2.00× over the default" in out and "transpose" not in out
    assert [row["decision"]["noisy"] for row in json.loads(tune("show --json"))] == [False] * 4 + [True]
    assert "Noisy: waited for a core" in tune("explain --seq-len 4096")
    assert "Noisy entries: 1" in tune("publish --dry-run")
    assert "only noisy" in tune("export --format replay --seq-len 4096", 2)
    trials = csv.DictReader(io.StringIO(tune("export --format csv")))
    assert {(row["seq_len"], row["training"]) for row in trials if row["noisy"]} == {("4096", "false")}


def test_an_omitted_option_has_its_default(tune, store):
    fill_noisy(store)
    assert [len(json.loads(tune(f"show --training {value} --json"))) for value in ("false", "true")] == [4, 1]
    assert "training" not in json.loads(tune("explain --json"))["problem"]["options"]
    assert json.loads(tune("explain --training true --seq-len 1500 --json"))["lookup"]["source"] == "nearest"
    assert "triton block=128 stages=1 warps=4 for" in tune("pin block=128 --training true --reason x")


def test_many_long_axes_fit_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    names = ["number_of_experts_per_token", "intermediate_hidden_dimension", "sequence_length", "batch"]
    points = itertools.product((2, 14336), repeat=4)
    problems = [Problem.of("mine", "forward", "bf16", dict(zip(names, point, strict=True))) for point in points]
    row = ["BLOCK_SIZE_ALONG_ROWS=128 BLOCK_SIZE_ALONG_COLUMNS=64", "10.0 µs", "1,678", "2.00×", "3.00×", "noisy"]
    print_problems("mine", problems, FIGURES, [row] * 16, {})
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80
    assert out.count("BLOCK_SIZE_ALONG_COLUMNS=64") == 16
