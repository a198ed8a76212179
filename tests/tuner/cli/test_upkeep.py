"""`tune runs`, `prune`, `backup` and `restore`."""

import json

import pytest

from fusetune.store import open_store
from fusetune.users import whoami
from support import history


@pytest.fixture
def tune(call, tmp_path):
    with open_store(tmp_path / "fusetune.db", create=True) as store:
        history.fill(store, 2)
        store.add_run(history.make_run(started=5, id="dead-run", user="kim\x1b[2J", labels={"rack": "7"}))
    return lambda *words, status=0: call("tune", *words, status=status)


def test_runs_are_listed_with_their_users_labels_and_states(tune):
    assert [run["state"] for run in json.loads(tune("runs", "--json"))] == ["finished", "lost"]
    listed = tune("runs", "--label", "rack=7")
    assert all(text in listed for text in ("dead-run", "lost", "kim", "node-1", "rack=7"))
    assert "finished" not in listed and "\x1b" not in listed
    assert "No run matches" in tune("runs", "--label", "rack=8")


def test_a_run_is_retracted_by_the_start_of_its_id_and_that_is_undone(tune):
    id_ = json.loads(tune("runs", "--json"))[0]["id"][:8]
    assert "2 problems decided again, 2 winners changed" in tune("runs", "--retract", id_, "--reason", "a bad fan")
    assert f"retracted by {whoami()}" in tune("runs") and "a bad fan" in tune("runs")
    assert "already retracted" in tune("runs", "--retract", id_, "--reason", "twice")
    assert "counts again: 2 problems" in tune("runs", "--undo", id_)
    assert "is not retracted" in tune("runs", "--undo", id_)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("runs --retract dead-run", "needs --reason"),
        ("runs --retract nothing --reason x", "no run 'nothing'"),
        ("runs --retract dead-run --undo dead-run --reason x", "not both"),
        ("runs --reason x", "goes with --retract"),
        ("runs --label rack", "KEY=VALUE"),
        ("prune --db missing.db", "no database at"),
        ("backup copy.db --db missing.db", "no database at"),
        ("backup fusetune.db --force", "the database itself"),
        ("restore missing.db --db new.db", "no database at"),
        ("restore fusetune.db", "is not empty"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tune, tmp_path, words, message):
    assert message in tune(*words.split(), status=2)
    assert [path.name for path in tmp_path.glob("*.db")] == ["fusetune.db"]


def test_a_backup_is_restored_and_then_pruned(tune):
    assert "2 runs, 24 trials" in tune("backup", "copy.db")
    assert "2 runs, 24 trials" in tune("restore", "copy.db", "--db", "new.db")
    assert "Would drop" in tune("prune", "--dry-run", "--db", "new.db")
    assert "Dropped" in tune("prune", "--db", "new.db")
    assert "nothing to prune" in tune("prune", "--db", "new.db")
    assert tune("show", "--json") == tune("show", "--json", "--db", "new.db")


def test_an_import_says_when_it_made_the_database(tune, tmp_path):
    assert f"Created a new, empty database at {tmp_path / 'typo.db'}" in tune(
        "import", "fusetune.db", "--db", "typo.db"
    )
    assert "Created" not in tune("import", "fusetune.db", "--db", "typo.db")
