"""`GET /metrics`, read with Prometheus's own parser."""

import re

from fastapi.testclient import TestClient
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics
from prometheus_client.parser import text_string_to_metric_families as parse
from sqlalchemy import event

from fusetune import select
from fusetune.remote import tokens
from fusetune.store import StoreError, wire
from fusetune_server.app import create_app
from support import history

SITE = "http://127.0.0.1:8000"
METRICS = f"{SITE}/metrics"
JSON = {"Content-Type": "application/json"}


def scrape(client, **headers):
    """Each sample's value, by its name without `fusetune_` and then its labels' values."""
    samples = (
        s for family in parse(client.get(METRICS, headers=headers).raise_for_status().text) for s in family.samples
    )
    return {" ".join([s.name.removeprefix("fusetune_"), *s.labels.values()]): s.value for s in samples}


def requests(client):
    found = scrape(client).items()
    return {key.partition(" ")[2]: value for key, value in found if key.startswith("http_requests_total")}


def test_it_follows_what_nodes_send_and_what_is_published(api, store):
    before = scrape(api)
    assert [before[name] for name in ("studies", "release_number")] == [24, 0]
    assert "release_age_seconds" not in before

    (batch,) = history.sweep(1, 4, kernel="norm")
    for _ in range(2):
        api.post("/batches", content=wire.dump_batch(batch), headers=JSON).raise_for_status()
    api.post("/batches", content="{}", headers=JSON)
    api.post("/batches", content="not JSON")
    select.publish(store, reviewed_against=None, who="ci")

    after = scrape(api)
    expected = {
        "batches_received_total": 2,
        "batches_refused_total 400": 1,
        "batches_refused_total 415": 1,
        "batches_refused_total 401": 0,
        "trials_received_total": 4,
        "duplicate_trials_received_total": 4,
        "studies_by_state current": 25,
        "studies_by_state stale": 0,
        "release_number": 1,
        "runs lost": store.run_states()["lost"],
    }
    assert {name: after[name] for name in expected} == expected
    assert sum(value for name, value in after.items() if name.startswith("trials ")) == 24 * 12 + 4
    assert sum(value for name, value in after.items() if name.startswith("runs ")) == store.runs().total
    assert "release_age_seconds" in after


def test_requests_are_counted_by_template_whatever_callers_send(store):
    app = create_app(store, root_path="/team")
    app.get("/broken")(lambda: 1 / 0)
    with TestClient(app, base_url=SITE, raise_server_exceptions=False) as client:
        for number, prefix in enumerate(("", "/team")):
            for path in (f"/api/v1/studies/{number}", f"/studies/{number}", f"/nothing/{number}", "/broken"):
                client.get(prefix + path)
            client.head(f"{prefix}/api/v1/health")
            client.request(f"ODD{number}", f"{prefix}/api/v1/health")
        assert requests(client) == {
            "GET /api/v1/studies/{study} 404": 2,
            "GET /studies/{study_id} 404": 2,
            "GET unmatched 404": 2,
            "GET /broken 500": 2,
            "HEAD /api/v1/health 200": 2,
            "other /api/v1/health 405": 2,
        }
        assert scrape(client)["http_request_duration_seconds_count GET /broken"] == 2
    with TestClient(create_app(store), base_url=SITE) as another:
        assert requests(another) == {}


def test_it_speaks_openmetrics_when_asked(api):
    answer = api.get(METRICS, headers={"Accept": "application/openmetrics-text;version=1.0.0,text/plain;q=0.5"})
    assert answer.headers["content-type"].startswith("application/openmetrics-text")
    assert "fusetune_runs" in [family.name for family in parse_openmetrics(answer.text)]


def test_it_needs_what_any_read_needs(api, store):
    assert api.get(METRICS, headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 403
    token = tokens.create(store, "prometheus", "read")
    refused = api.get(METRICS)
    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
    assert scrape(api, authorization=f"Bearer {token}")["studies"] == 24
    store.tokens.revoke("prometheus")
    assert api.get(METRICS, headers={"Authorization": f"Bearer {token}"}).status_code == 401


def test_without_the_database_a_scrape_fails_and_a_later_one_counts_it(api, store, monkeypatch):
    def refuse(*_):
        raise StoreError("the database is down")

    with monkeypatch.context() as down:
        down.setattr(store._database, "_transaction", refuse)
        assert api.get(METRICS).status_code == 503
    assert requests(api) == {"GET /metrics 503": 1}


def test_a_scrape_reads_no_trial_or_round(api, store):
    statements = []
    event.listen(store._database._engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    scrape(api)
    assert statements and not [each for each in statements if re.search(r"(FROM|JOIN) (trials|rounds)\b", each)]
