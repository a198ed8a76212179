"""`tune run --stale`, from a first sweep to a current table."""

from dataclasses import replace
from functools import partial

import pytest

from fusetune.store import open_store
from fusetune_core.table import Table
from support import history
from support.server import Server
from support.sweeps import TOY


@pytest.fixture
def here(call, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return partial(call, "tune")


def test_it_tunes_again_what_the_database_and_the_server_hold(folder, here):
    (folder.path / "sweep.yaml").write_text(f"kernel: {TOY}\naxes: {{n: 64}}")
    folder.tune("run", "sweep.yaml", "--trials", 1)
    (folder.path / "sweep.yaml").unlink()
    ((study, _, _),) = folder.stored()
    with open_store(folder.path / "server.db", create=True) as store:
        store.add_run(run := history.make_run(study.device))
        for each in (
            replace(study, problem=replace(study.problem, sizes=(("n", 32),))),
            history.make_study("lost", study.device),
        ):
            store.add_round(each, history.make_round(run, {study.default: 1e-3}))
    source = folder.path / "toy.py"
    source.write_text(source.read_text().replace("STEPS = 20", "STEPS = 21"))
    with Server(folder.path / "server.db") as server:
        said = here("run", "--stale", "--trials", 1, "--server", server.url, "-o", "configs.json")
        assert "toy has 2 stale problems: source changed" in said and "Left out 1 stale problem of lost" in said
        with server.client() as api:
            current = api.get("/studies?kernel=toy&state=current").json()["items"]
        assert [each["problem"]["sizes"]["n"] for each in current] == [32, 64]
        assert "none of the stale problems" in here("run", "--stale", "--server", server.url, status=1)
    entries = Table.read(folder.path / "configs.json").entries
    assert len(entries) == 2 and study.environment not in {entry.environment for entry in entries}
    said = here("run", "--stale", "--server", server.url, "-o", "again.json")
    assert "cannot reach" in said and f"Nothing is stale on {study.device}." in said
    assert Table.read(folder.path / "again.json").entries == entries


def test_with_nothing_to_do_it_says_why(folder, here):
    here("run", "--stale", status=2)
    assert not folder.db.exists()
    with open_store(folder.db, create=True) as store:
        history.fill(store, 2)
    said = here("run", "--stale")
    assert "has winners only for Made-up GPU" in said and "Nothing is stale on" in said
    assert '"problems": []' in here("run", "--stale", "--json")
    assert '"problems": []' in here("run", "--stale", "--json", "--dry-run")
    assert "only one of" in here("run", "rope", "--stale", status=2)
    assert "has no cuda:99" in here("run", "--stale", "--device", "cuda:99", status=2)
