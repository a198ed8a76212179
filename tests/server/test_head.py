"""HEAD answers as GET does, without the body."""

import http.client
import itertools
import re

from fastapi.responses import StreamingResponse

from fusetune import select
from fusetune.remote import tokens
from fusetune_server import pages
from support.server import Server


def test_head_has_the_status_and_headers_of_get_and_leaves_the_connection_usable(store):
    select.publish(store, reviewed_against=None, who="ci")
    allowed = {"Authorization": f"Bearer {tokens.create(store, 'ci', 'read')}"}
    routes = ("health", "health/ready", "summary", "trials.csv", "releases/latest/table", "batches", "nothing")
    with Server(store.name) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)

        def ask(method, path, headers):
            connection.request(method, path, headers=headers)
            answer = connection.getresponse()
            answer.read()  # of HEAD it reads nothing, so a body would spoil the next answer
            return answer.status, [header for header in answer.getheaders() if header[0] != "date"]

        statuses = set()
        for path in ("/releases", "/login", "/static/live.js", *(f"/api/v1/{route}" for route in routes)):
            for headers in ({}, allowed, allowed | {"Accept-Encoding": "gzip"}):
                head = ask("HEAD", path, headers)
                assert head == ask("GET", path, headers), path
                statuses.add(head[0])
        connection.close()
        assert (statuses, server.log()) == ({200, 303, 401, 404, 405}, "")


def test_every_get_route_answers_head(api):
    described = api.get("/openapi.json").json()["paths"]
    paths = [path for path, methods in described.items() if "get" in methods]
    for path in (*paths, *(route.path for route in pages.router.routes), "/metrics"):
        url = "http://127.0.0.1:8000" + re.sub(r"{\w+}", "1", path)
        head, get = api.head(url), api.get(url)
        assert (head.status_code, head.headers["content-type"]) == (get.status_code, get.headers["content-type"]), path
    assert not [path for path, methods in described.items() if "head" in methods]


def test_head_does_not_produce_the_rest_of_a_download(api):
    made = itertools.count()
    api.app.get("/api/v1/long")(lambda: StreamingResponse(str(next(made)) for _ in range(1000)))
    assert api.head("/long").status_code == 200
    assert next(made) < 10
