"""`tune run`, `tune check` and `tune kernels` as a user runs them."""

import json
import sqlite3
import sys

import pytest

from fusetune.cli import main
from fusetune_core.table import Entry, Table
from support.sweeps import TOY, finish, steps


@pytest.fixture
def here(folder, monkeypatch, capsys):
    """Runs a command in this process, which saves importing torch again."""
    monkeypatch.chdir(folder.path)
    monkeypatch.setattr("tempfile.tempdir", str(folder.path.parent))

    def tune(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["tune", *args])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, out + err
        return out, err

    return tune


def test_rope_from_flags_to_a_table(folder, here):
    command = ["run", "--kernel", "rope", "--dtype", "BF16", "--seq-len", "8,16", "--heads", "2", "--trials", "2"]
    out, err = here(*command, "-o", "configs.json")
    assert all(text in out for text in ("winner", "GB/s", "vs default", "vs PyTorch", "Tuned 2 of 2 problems"))
    assert "[2/2] rope forward bf16" in err
    assert {entry.problem["seq_len"] for entry in Table.read("configs.json").entries} == {8, 16}
    assert "Nothing to measure" in here(*command)[0]


def test_a_check_passes_a_sound_table_and_fails_a_spoiled_kernel(folder, here):
    here("run", TOY, "--trials", "1")
    [(study, _, _)] = folder.stored()
    Table([Entry(study.problem, study.device, study.environment, study.default, pinned=True)]).write("t.json")
    assert "1 ok." in here("check", "t.json", "--kernel", TOY)[0]
    assert "nothing to check" in here("check", "t.json", "--kernel", "rope", status=2)[1]
    (folder.path / "spoil").touch()
    [finding] = json.loads(here("check", "t.json", "--kernel", TOY, "--json", status=1)[0])
    assert finding["verdict"] == "regressed" and finding["why"].startswith("wrong")


@pytest.mark.full
def test_a_changed_source_recovers_with_a_fifth_of_the_trials_and_going_back_needs_none(folder):
    (folder.path / "specs").mkdir()
    (folder.path / "specs/toy.yaml").write_text(f"kernel: ../{TOY}\ntrials: 15\n")
    command, source = ("run", "specs/toy.yaml", "-o", "t.json"), (folder.path / "toy.py").read_text()
    folder.tune(*command)
    before = (folder.path / "t.json").read_bytes()
    (folder.path / "toy.py").write_text(source + "EDITED = True\n")
    assert "toy are stale (source changed from" in folder.tune(*command)[1]
    assert sorted(len(set(steps(trials))) for _, trials, _ in folder.stored()) == [3, 15]
    assert (folder.path / "t.json").read_bytes() != before
    (folder.path / "toy.py").write_text(source)
    assert folder.json(*command)["measured"] == 0
    assert (folder.path / "t.json").read_bytes() == before


def test_a_failed_problem_gives_status_1_and_is_listed(here):
    out, _ = here("run", TOY, "--mode", "plain,hopeless", "--n", f"4096,{2**50}", "--trials", "1", status=1)
    assert all(text in out for text in ("Skipped (2)", "Failed (1)", "Configs that failed: 2 wrong", "Tuned 1 of 4"))


def test_a_kernel_whose_inputs_cannot_be_made_is_bad_input(here):
    assert "toy.py, line" in here("run", TOY, "--mode", "no-inputs", status=2)[1]


def test_a_budget_that_ends_during_start_up_lists_every_problem(here):
    out, _ = here("run", TOY, "--n", "8,16", "--budget", "0.001s")
    assert "Not reached within the budget (2):" in out and "toy forward fp32 n=16" in out


def test_a_dry_run_lists_the_problems_and_creates_nothing(folder, here):
    forecast = json.loads(here("run", TOY, "--n", f"64,{2**40}", "--strategy", "exhaustive", "--dry-run", "--json")[0])
    assert [(each["problem"]["sizes"]["n"], each["trials"]) for each in forecast["problems"]] == [(64, 20), (2**40, 20)]
    assert forecast["memory_bytes"] > 8 * 2**40
    assert "Nothing was measured" in here("run", "demo", "--dry-run")[0]
    assert not folder.db.exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--kernel rpoe", "Did you mean 'rope'"),
        ("rope --head-dim 7", "rotary size of 7"),
        ("rope --trails 5", "Did you mean '--trials'"),
        ("rope --trials 0", "trials must be"),
        ("rope --seed x", "seed must be"),
        ("rope --budget soon", "budget must be"),
        ("rope --strategy randm", "Did you mean 'random'"),
        ("rope --shard 0/8", "shard must be"),
        ("rope --device tpu", "a device is cpu"),
        ("rope --device cpu --ray auto", "cannot go with --ray"),
        ("rope --ray nowhere", "HOST:PORT"),
        ("rope --server ftp://127.0.0.1", "http"),
        ("rope -o missing/configs.json", "no such folder"),
        ("rope -o fusetune.db", "is the database"),
        ("toy.py:tyo", "Did you mean 'toy'"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(folder, here, args, message):
    out, err = here("run", *args.split(), status=2)
    assert (out, err.count("\n")) == ("", 1) and message in err
    assert [path.name for path in folder.path.iterdir()] == ["toy.py"]


def test_a_database_that_is_not_ours_is_left_alone(folder, here):
    connection = sqlite3.connect(folder.db)
    connection.execute("create table mine (x)")
    connection.close()
    before = folder.db.read_bytes()
    assert "not a fusetune database" in here("run", TOY, status=2)[1]
    assert folder.db.read_bytes() == before


def test_kernels_and_help_show_the_axes(here):
    [rope] = [kernel for kernel in json.loads(here("kernels", "--json")[0]) if kernel["name"] == "rope"]
    assert "demo" in rope["presets"] and "head_dim" in [axis["name"] for axis in rope["axes"]]
    assert "plain,faulty" in here("kernels", TOY)[0]
    assert "--rotary-fraction" in here("run", "--help")[0]


def test_help_loads_none_of_the_sweep(folder):
    _, imports = finish(folder.start("run", "--help", PYTHONPROFILEIMPORTTIME="1"))
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded and not loaded & {"torch", "scipy", "sqlalchemy", "fusetune.sweep"}
