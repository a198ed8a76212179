"""Benchmarks on their way to a server, and what its API says of them."""

import json
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from pydantic import create_model

from fusetune import remote
from fusetune.store import Batch, open_store, wire
from fusetune_core.errors import InputError
from fusetune_core.records import PEAK_BYTES, Commit
from fusetune_server.app import create_app
from support import history
from support.team import fill_benchmarks

SITE = "http://127.0.0.1:8000"
SHAS = [history.make_commit(number).sha for number in range(6)]


def items(api, path, **params):
    return api.get(path, params=params).raise_for_status().json()["items"]


def test_an_old_server_gets_every_sweep_and_the_benchmarks_once_it_is_upgraded(api, store, tmp_path, monkeypatch):
    kept = {name: (each.annotation, each) for name, each in wire.BatchModel.model_fields.items()}
    del kept["comparisons"]
    old = create_model("Old", __base__=wire._Model, **kept)
    old.comparisons, old.build = (), wire.BatchModel.build
    with open_store(tmp_path / "node.db", create=True) as node, remote.Client(SITE) as client:
        api.headers["Content-Type"] = "application/json"
        monkeypatch.setattr(client._http, "stream", api.stream)
        series = fill_benchmarks(node)
        unsent = node.outbox.unsent_trials(client.url)
        history.fill(node, 1, kernel="later")
        with monkeypatch.context() as patch, pytest.raises(InputError, match="too old to take benchmarks"):
            patch.setattr(wire, "BatchModel", old)
            list(remote.push(node, client))
        assert "later" in store.catalog().facets().kernels
        assert node.outbox.unsent_trials(client.url) == unsent
        assert sum(added.trials for added in remote.push(node, client)) == unsent
        assert store.benchmarks.get(series.id) == series
        node.outbox.mark_sent(client.url, 0)
        assert sum(added.duplicates for added in remote.push(node, client)) == unsent + 12


def test_steps_are_judged_against_clean_quiet_results_of_the_same_series(database_url):
    with open_store(database_url, create=True) as store, TestClient(create_app(store), f"{SITE}/api/v1") as api:
        path = f"/benchmarks/{fill_benchmarks(store).id}"
        assert [len(items(api, "/benchmarks", **where)) for where in ({}, {"device": "cpu"}, {"name": "x"})] == [
            4,
            1,
            0,
        ]
        ids = [*SHAS[:2], f"{SHAS[1]}-dirty", *SHAS[2:]]
        assert [each["id"] for each in items(api, f"{path}/commits")] == ids[::-1]
        points = items(api, f"{path}/points", commit=SHAS[2][:7], offset=1, limit=2)
        assert [list(each["point"].values()) for each in points] == [[1024, "fp32"], [4096, "fp32"]]
        assert [row["verdict"] for row in points[0]["rows"]] == ["baseline", "faster", None]
        first, *later = items(api, f"{path}/points/{points[0]['point_id']}")[::-1]
        assert (first["base"], first["changes"]) == (None, [])
        assert [(SHAS.index(each["base"]["sha"]), each["changes"][1]["verdict"]) for each in later] == [
            (0, "same"),
            (1, "regressed"),
            (1, "regressed"),
            (2, "cannot tell"),
            (2, "same"),
            (4, "improved"),
        ]
        assert len(items(api, f"{path}/comparisons", offset=40)) == 2
        for missing in ("/benchmarks/%00", f"{path}/points?commit=ffff", f"{path}/points/%00"):
            assert api.get(missing).status_code == 404, missing


def test_the_newest_quiet_result_stands_and_one_from_outside_git_is_no_base(api, store):
    run = history.make_run()
    made = [
        history.make_comparison(run, {"a": 1e-3}, commit=commit, noise=noise, created=created)
        for commit, noise, created in [(0, "", 3.0), (0, "", 2.0), (0, "busy", 4.0), (Commit(), "", 1.0)]
    ]
    store.ingest(Batch([run], comparisons=made))
    path = f"/benchmarks/{store.benchmarks.series()[0].id}/points"
    assert [(each["id"], each["base"]) for each in items(api, path)] == [(made[0].id, None)]
    assert items(api, path, commit="none")[0]["id"] == made[3].id


def test_extreme_values_from_a_node_break_no_page(api):
    run = history.make_run(peak_bytes_per_s=5e-324)
    made = []
    for number, (n, seconds) in enumerate([(1e308, 1e6), (5e-324, 1e-12), (-1e308, 1.0), (2**64, 1.0), ("x", 1.0)]):
        for at, point in enumerate(({"n": n, "status": 1}, {"n": 1}, {"n": n, "other": True}, {})):
            each = history.make_comparison(run, {"a": 1.0}, point, commit=history.make_commit(number, time=1e11 - 60))
            note = {PEAK_BYTES: ("many", -1, 1e308, True)[at]}
            made.append(replace(each, bytes=2**62, trials=(replace(each.trials[0], samples=(seconds,), notes=note),)))
    api.post("/batches", json=json.loads(wire.dump_batch(Batch([run], comparisons=made)))).raise_for_status()
    (series,) = (each["id"] for each in items(api, "/benchmarks"))
    for commit in items(api, f"/benchmarks/{series}/commits"):
        point = items(api, f"/benchmarks/{series}/points", commit=commit["id"])[-1]["point_id"]
        api.get(f"{SITE}/benchmarks?series={series}&commit={commit['id']}&point={point}").raise_for_status()
