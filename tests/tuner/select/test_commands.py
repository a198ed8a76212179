import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from fusetune.select import build_table
from fusetune.store import open_store
from fusetune_core.shapes import shape_line
from fusetune_core.table import Table
from support import history
from support.history import DEFAULT, EPOCH, NEWER_ENVIRONMENT, config, make_round, make_study, make_trial


@pytest.fixture(autouse=True)
def _swept(store, run):
    for seq_len, transpose, time in [(1024, "none", 1e-5), (2048, "none", 2e-5), (1024, "2-3", 1.5e-5)]:
        times = {DEFAULT: 2 * time, config(64): time, history.TORCH: 3 * time}
        store.add_round(make_study(seq_len=seq_len, transpose=transpose), make_round(run, times, noise=0))


def squeezed(text):
    return " ".join(text.split())


def test_show_gives_winners_and_layout_advice(tune):
    out = squeezed(tune("show"))
    assert "1024 none block=64 10.0 µs 1,678 2.00× 3.00×" in out
    assert "transpose=2-3 +50.0% +50.0% 1" in out
    (row,) = json.loads(tune("show ROPE --seq-len 2048 --dtype BFloat16 --json"))
    assert row["decision"]["time_us"]["value"] == pytest.approx(20)
    assert [cost["cost"] for cost in json.loads(tune("show --layouts --json"))] == pytest.approx([1, 1.5])
    assert "+0.0% +0.0% 2 0 0 1" in squeezed(tune("show --regret"))
    assert "No results match" in tune("show --seq-len 7")


def test_stale_results_are_named_and_left_out(tune, store):
    history.fill(store, 2, environment=NEWER_ENVIRONMENT, started=EPOCH + 100)
    assert "3 results from" in tune("show") and "compiler changed from triton 3.6.0" in tune("show --stale")
    assert [len(json.loads(tune(f"show --json {flag}"))) for flag in ("", "--stale", "--environment aaaa")] == [2, 3, 3]
    assert len(Table.loads(tune("export")).entries) == 2
    assert "2 problems are left out" in tune.stderr
    assert len(Table.loads(tune("export --environment 3.6.0")).entries) == 3
    assert tune.stderr == ""
    assert "Stale: source changed" in tune("explain --seq-len 2048")


def test_coverage_of_a_recording_with_a_torn_line(tune):
    lines = [shape_line(make_study(seq_len=n).problem, count) for n, count in {1024: 6, 3000: 3, 1: 1}.items()]
    Path("shapes.jsonl").write_text("".join(lines) + lines[0][:30])
    assert "10 60.0% 30.0% 10.0%" in squeezed(tune("show --coverage shapes.jsonl"))
    assert "torn line 4" in tune.stderr
    tune("export -o t.json")
    (found,) = json.loads(tune("show --coverage shapes.jsonl --table t.json --db none.db --json"))
    assert found["calls"] == {"exact": 6, "nearest": 3, "default": 1}


def test_exports(tune, store):
    tune("export -o configs.json")
    assert Path("configs.json").read_text() == build_table(store).dumps()
    tune("export -o trials.CSV --transpose none")
    with open("trials.CSV", encoding="utf-8") as file:
        assert [row["median_us"] for row in csv.DictReader(file)] == ["20.0", "10.0", "30.0", "40.0", "20.0", "60.0"]
    tune("export --format replay --seq-len 2048 -o space.csv.gz")
    (score,) = json.loads(tune("replay space.csv.gz --trials 3 --seeds 1 --strategy exhaustive --json"))
    assert score["score"] == 1


def test_explain_measured_near_and_far_shapes(tune):
    out = squeezed(tune("explain --seq-len 2048"))
    assert "Why: 2.00× as fast as the default" in out and "torch slower 60.0 60.0–60.0 3.00×" in out
    near = json.loads(tune("explain --seq-len 4096 --json"))["lookup"]
    assert (near["source"], near["distance"], near["entry"]["problem"]["sizes"]["seq_len"]) == ("nearest", 1, 2048)
    assert "A job runs the default" in tune("explain --seq-len 1000000")


def test_pin_ban_diff_and_undo(tune):
    tune("export -o before.json")
    assert "Added pin 1" in tune("pin TORCH --seq-len 2048 --reason 'known good'")
    assert "Added ban 2" in tune("ban 'triton block = 64, warps=4, stages=1' --transpose 2-3 --reason hangs")
    assert "known good" in tune("pin") and "hangs" not in tune("pin")
    (ban,) = json.loads(tune("ban --json"))
    assert ban["who"] and (ban["problem"]["options"], ban["device"]) == ({"transpose": "2-3"}, None)
    out = tune("diff before.json draft")
    assert "torch (pinned)" in out and "ban added" in out and "2 changed" in out
    assert "there is no pin 2" in tune("pin --undo 2", 2)
    tune("pin --undo 1")
    tune("ban --undo 2")
    assert "The tables are the same" in tune("diff before.json draft")


def test_publish_and_roll_back(tune, store):
    assert "3 added" in tune("publish --dry-run") and store.releases.latest() is None
    assert json.loads(tune("publish --name v1 --json"))["release"]["number"] == 1
    assert "Nothing was published" in tune("publish")
    tune("ban 'triton block=64 warps=4 stages=1' --reason hangs")
    assert "published release 1" in tune("publish --against 0", 1)
    assert "Published release 2" in tune("publish --against 1")
    assert json.loads(tune("diff release:v1 latest --json"))["counts"]["changed"] == 3
    tune("publish --rollback v1 --note 'too slow'")
    assert tune("export --release latest") == tune("export --release 1") != tune("export")
    assert [each["restores"] for each in json.loads(tune("publish --list --json"))] == [1, None, None]


def test_import_merges_shards_once(tune):
    with open_store("whole.db", create=True) as whole:
        for shard in range(2):
            with open_store(f"shard{shard}.db", create=True, wal=False) as part:
                for store in (part, whole):
                    history.fill(store, 2, first=2 * shard)
    first = json.loads(tune("import shard1.db shard0.db --db all.db --json"))
    again = json.loads(tune("import shard0.db shard1.db all.db --db all.db --json"))
    assert [(each["trials"], each["duplicates"]) for each in first + again] == [(24, 0)] * 2 + [(0, 24)] * 2 + [(0, 0)]
    assert tune("export --db all.db") == tune("export --db whole.db")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show --db none.db", "there is no database at none.db"),
        ("show --kernel roep", "Did you mean 'rope'"),
        ("show --seq-lne 5", "Did you mean '--seq-len'"),
        ("show --dtype bf17", "Did you mean 'bf16'"),
        ("show --seq-len long", "must be a positive whole number"),
        ("show --device H100", "Made-up GPU"),
        ("show --regret --stale", "choose one"),
        ("show --coverage none.jsonl", "cannot read"),
        ("export -o fusetune.db", "is a database"),
        ("export -o no/such.json", "cannot write"),
        ("export -o out.json --seq-len 7", "nothing to export"),
        ("export --release 4", "there is no release"),
        ("explain --seq-len 1024,2048", "Choose one with --seq-len: 1024, 2048"),
        ("explain --dtype fp32", "runs the kernel's default"),
        ("diff fusetune.db draft", "not a fusetune table"),
        ("pin torch", "needs --reason"),
        ("pin 'triton block=16 warps=4 stages=1' --reason x", "no ok trial"),
        ("pin 'triton block=64' --reason x", "needs a value for warps"),
        ("ban 'triton blok=64' --reason x", "Did you mean 'block'"),
        ("ban 'triton block=65 warps=4 stages=1' --reason x", "unknown block '65'"),
        ("ban 'triton 64' --reason x", "write a config as"),
        ("publish --rollback 1", "there is no release"),
        ("import fusetune.db none.db --db new.db", "there is no database at none.db"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tune, store, line, message):
    before = store.revision(), sorted(Path().iterdir())
    assert message in tune(line, 2)
    assert (store.revision(), sorted(Path().iterdir())) == before


def test_a_nodes_text_cannot_drive_the_terminal(tune, store, run):
    store.add_trial(make_study(), make_trial(run, config(16), status="crash", message="\x1b[2J[bold]boom"))
    assert "\ufffd[2J[bold]boom" in tune("explain")


def test_reading_results_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from fusetune.cli import main; main()"
    command = [sys.executable, "-c", script, "show", "--seq-len", "2048", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)) == 1
