"""Retracting runs through the API, and nodes whose clocks or servers differ."""

import json
import time
from email.utils import formatdate

import httpx
import pytest

from fusetune.remote import Client, push
from fusetune.remote.tokens import create
from fusetune.store import Added, Batch, Findings, wire
from support import history


def test_only_a_publisher_retracts_and_a_later_push_does_not_bring_the_run_back(store, api):
    node, ops = ({"Authorization": f"Bearer {create(store, *who)}"} for who in (("node", "submit"), ("ops", "publish")))
    path = f"/runs/{store.runs().items[0].run.id}/retraction"
    assert api.post(path, json={"reason": "a bad fan"}, headers=node).status_code == 403
    assert api.post(path, json={"reason": " "}, headers=ops).status_code == 400
    assert api.post("/runs/nothing/retraction", json={"reason": "x"}, headers=ops).status_code == 404

    answer = api.post(path, json={"reason": "a bad fan"}, headers=ops).json()
    assert (answer["retracted"]["who"], answer["decided_again"]) == ("ops", 24)
    for batch in history.sweep(30):
        api.post("/batches", json=json.loads(wire.dump_batch(batch)), headers=node).raise_for_status()
    assert api.get("/studies", headers=ops).json()["total"] == 0

    assert api.delete(path, headers=node).status_code == 403
    assert api.delete(path, headers=ops).json()["retractions"][0]["undone_by"] == "ops"
    assert api.get("/studies", headers=ops).json()["total"] == 30


def test_a_lost_run_keeps_the_state_that_the_last_release_gave_it(store, api):
    store.add_run(run := history.make_run())
    answer = api.get(f"/runs/{run.id}").json()
    assert (answer["state"], answer["status"]) == ("stopped", "lost")


def test_a_round_a_century_ahead_is_kept_and_yields(store, api):
    study, rounds = history.make_study("other"), []
    for date in (time.time() + 100 * 365 * 86400, time.time()):
        run = history.make_run(started=date)
        rounds.append(history.make_round(run, {history.DEFAULT: 1e-5}, created=date))
        api.post("/batches", json=json.loads(wire.dump_batch(Batch([run], [Findings(study, rounds=rounds[-1:])]))))
    assert [each.id for each in store.rounds(study)] == [each.id for each in rounds]
    assert store.decision(study).round_id == rounds[1].id


def pushed(store, answer):
    """The number of trials that a stand-in for the server took."""
    with Client("http://127.0.0.1:9") as client:
        client._http = httpx.Client(base_url=client.url, transport=httpx.MockTransport(answer))
        return sum(added.trials for added in push(store, client))


def receipt(request, **headers):
    return httpx.Response(
        200, json=Added(trials=wire.load_batch(request.content).trial_count)._asdict(), headers=headers
    )


def test_a_server_of_the_last_release_gets_runs_without_what_it_refuses(store):
    def answer(request):
        if any("user" in run for run in json.loads(request.content)["runs"]):
            return httpx.Response(400, json={"detail": "runs.0.user: Extra inputs are not permitted"})
        return receipt(request)

    store.add_run(history.make_run(user="ops"))
    assert pushed(store, answer) == 24 * 12


@pytest.mark.parametrize(("ahead", "said"), [(7200 + 60, "2 hours behind"), (-7200 - 60, "2 hours ahead of")])
def test_a_node_warns_of_skew_and_then_goes_by_the_server_s_clock(store, capsys, ahead, said):
    pushed(store, lambda request: receipt(request, date=formatdate(time.time() + ahead, usegmt=True)))
    assert capsys.readouterr().err.count(said) == 1
    assert store.now() - time.time() == pytest.approx(ahead, abs=50)
