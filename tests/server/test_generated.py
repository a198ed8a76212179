"""Requests that nobody would send on purpose: generated from the OpenAPI document, malformed, or too large."""

import http.client
import json
import subprocess
import sys

import pytest

from fusetune import select
from fusetune.store import open_store, wire
from fusetune_server.guards import MAX_BODY_BYTES
from support import history
from support.server import Server
from support.team import fill_benchmarks

AWKWARD = ["\0", "a\0b", "\ud800", "", "x" * 300, -1, 2**31, 2**63, 10**400, 1e308, 5e-324, float("nan"), None, [], {}]


@pytest.fixture
def filled(database_url):
    """A server with results and a release, and one of its studies."""
    with open_store(database_url, create=True) as store:
        history.fill(store, 8)
        fill_benchmarks(store)
        select.publish(store, reviewed_against=None, who="ci")
        row = store.catalog().rows[0]
    with Server(database_url) as server:
        yield server, row
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("examples", [2, pytest.param(12, marks=pytest.mark.full)])
def test_schemathesis_finds_no_5xx_and_no_answer_that_breaks_the_document(filled, tmp_path, examples):
    server, row = filled
    real = {"path.study": row.id, "path.device": row.device_id, "path.other": "1"}
    with server.client() as api:
        series = api.get("/benchmarks").json()["items"][0]["id"]
        point = api.get(f"/benchmarks/{series}/points").json()["items"][0]["point_id"]
    real |= {"path.series": series, "path.point": point}
    settings = "\n".join(f'"{name}" = "{value}"' for name, value in real.items())
    (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{settings}\n")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = f"--checks {checks} --phases examples,fuzzing --mode all --max-examples {examples} --seed 1 --no-shrink"
    options += " --suppress-health-check all --request-timeout 120 --generation-database none"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/api/v1/openapi.json", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with server.client() as api:
        count = sum(map(len, api.get("/openapi.json").json()["paths"].values()))
    assert f"Tested: {count}" in done.stdout


def spoiled(data):
    """`data` with one leaf at a time replaced. Random bodies rarely get past validation; these reach the database."""
    if isinstance(data, dict):
        yield from ({**data, key: each} for key in data for each in spoiled(data[key]))
    elif isinstance(data, list) and data:
        yield from ([each, *data[1:]] for each in spoiled(data[0]))
    else:
        yield from (each for each in AWKWARD if isinstance(each, str) == isinstance(data, str))


def test_one_awkward_value_in_a_good_request_gives_no_5xx_then_or_later(filled):
    server, row = filled
    rule = {"study": row.id, "config": history.DEFAULT.to_json(), "reason": "why"}
    (batch,) = history.sweep(1, 4, kernel="norm")
    with server.client() as api:

        def post(path, text):
            response = api.post(path, content=text, headers={"Content-Type": "application/json"})
            assert response.status_code < 500, (path, text, server.log())

        ids = [batch.runs[0].id, batch.findings[0].rounds[0].id]
        ids += [trial.id for trial in (*batch.findings[0].trials, *batch.findings[0].rounds[0].trials)]
        for number, each in enumerate(spoiled(json.loads(wire.dump_batch(batch)))):
            text = json.dumps(each).replace('"norm"', f'"norm{number}"')
            for id_ in ids:  # new records each time: known ones would be skipped
                text = text.replace(id_, f"{id_}-{number}")
            post("/batches", text)
        release = {"reviewed_against": 1, "note": "why"}
        bodies = {"/pins": rule, "/bans": rule, "/session": {"token": "x"}, "/releases/1/rollback": release}
        for path, body in bodies.items():
            for each in spoiled(body):
                post(path, json.dumps(each))
        review = {"sha256": api.get("/review").json()["sha256"], "name": "v2"}
        for each in spoiled(release | review):
            post("/releases", json.dumps(each))
        for path in ("/runs/%00", "/releases/%00", "/releases/%ff/table", "/runs?device=%00"):
            assert api.get(path).status_code < 500, path
        for path in (
            "/summary",
            "/facets",
            "/studies?limit=1000",
            "/runs?limit=1000",
            "/table",
            "/review",
            "/trials.csv",
        ):
            assert api.get(path).status_code == 200, (path, server.log())
        for page in ("/", "/winners", "/explore", "/compare", "/runs", "/releases"):
            assert api.get(server.url + page).status_code == 200, (page, server.log())


def test_a_body_past_the_limit_is_refused_before_it_has_all_been_sent(tmp_path):
    with Server(tmp_path / "server.db") as server:
        limits = dict.fromkeys(("batches", "recordings"), wire.MAX_BYTES)
        for path, limit in (limits | dict.fromkeys(("pins", "session"), MAX_BODY_BYTES)).items():
            for chunked in (False, True):
                connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
                connection.putrequest("POST", f"/api/v1/{path}")
                connection.putheader("Content-Type", "application/json")
                connection.putheader(*(("Transfer-Encoding", "chunked") if chunked else ("Content-Length", limit + 1)))
                connection.endheaders(b"%x\r\n" % 2**30 + b" " * (limit + 1) if chunked else None)
                response = connection.getresponse()
                assert (response.status, f"{limit:,} bytes" in json.load(response)["detail"]) == (413, True)
                connection.close()
        with server.client() as api:
            fits = b'{"format": 1, "runs": [], "studies": []}'.ljust(wire.MAX_BYTES)
            assert api.post("/batches", content=fits, headers={"Content-Type": "application/json"}).status_code == 200
        assert server.log() == ""
