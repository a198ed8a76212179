"""Serving under a path prefix."""

import pytest
from fastapi import Request
from fastapi.testclient import TestClient

from fusetune.remote import tokens
from fusetune_core.errors import InputError
from fusetune_server.app import check_root_path, create_app
from fusetune_server.guards import MAX_BODY_BYTES

ROOT = "/team/tuning"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def site(store):
    app = create_app(store, root_path="team/tuning/")
    with TestClient(app, base_url="http://127.0.0.1:8000", follow_redirects=False) as client:
        yield client


@pytest.mark.parametrize(
    ("given", "taken"),
    [("", ""), ("/", ""), (" a ", "/a"), ("//a//b.c/", "/a/b.c"), ("/api/tuning", "/api/tuning"), ("/run", "/run")],
)
def test_a_prefix_has_one_spelling(given, taken):
    assert check_root_path(given) == taken


@pytest.mark.parametrize(
    "given", ["https://a.test/b", "/a b", "/a?b", "/a/../b", "/a;b", '/"', "/%2f", "/é", "a" * 201]
)
def test_a_prefix_that_would_need_escaping_is_refused(given):
    with pytest.raises(InputError, match="a path such as /team/tuning"):
        check_root_path(given)


@pytest.mark.parametrize("given", ["/benchmarks", "/api", "/api/v1/x", "/studies/x", "/static", "/metrics"])
def test_a_prefix_that_could_be_taken_for_a_route_is_refused(given):
    with pytest.raises(InputError, match="overlaps"):
        check_root_path(given)


def test_the_application_sees_the_same_request_whether_or_not_the_proxy_strips(site):
    @site.app.get("/seen/{rest:path}")
    def seen(request: Request):
        return [request.scope["root_path"], request.scope["path"], request.scope["raw_path"].decode()]

    for sent in (ROOT, ""):
        assert site.get(f"{sent}/seen/a%20b").json() == [ROOT, f"{ROOT}/seen/a b", f"{ROOT}/seen/a%20b"]
    assert [site.get(path).status_code for path in ("/", ROOT, f"{ROOT}/")] == [200] * 3
    assert [site.get(path).status_code for path in (f"{ROOT}x/", "/team", f"{ROOT}{ROOT}/")] == [404] * 3


@pytest.mark.parametrize("sent", [ROOT, ""], ids=["passed on", "stripped"])
def test_limits_errors_and_redirects_follow_the_prefix(site, store, sent):
    large = b'{"format": 1, "runs": [], "studies": []}'.ljust(MAX_BODY_BYTES + 1)
    assert site.post(f"{sent}/api/v1/batches", content=large, headers=JSON).status_code == 200
    assert site.post(f"{sent}/api/v1/pins", content=large, headers=JSON).status_code == 413
    assert site.get(f"{sent}/api/v1/nothing").json() == {"detail": "Not Found"}
    assert "text/html" in site.get(f"{sent}/nothing").headers["content-type"]
    assert site.get(f"{sent}/api/v1/openapi.json").json()["servers"] == [{"url": ROOT}]

    token = tokens.create(store, "ci", "read")
    assert site.get(f"{sent}/api/v1/summary").status_code == 401
    assert (
        site.get(f"{sent}/winners?a=b").headers["location"] == f"{ROOT}/login?next=%2Fteam%2Ftuning%2Fwinners%3Fa%3Db"
    )
    assert f"Path={ROOT};" in site.post(f"{sent}/api/v1/session", json={"token": token}).headers["set-cookie"]
    assert site.get(ROOT).status_code == 200
    site.delete(f"{ROOT}/api/v1/session")
    assert not site.cookies
