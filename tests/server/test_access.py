"""Tokens, roles, sessions, and the defences against other sites."""

import getpass
import json

import pytest
from fastapi.testclient import TestClient

from fusetune.remote import tokens
from fusetune_server.app import create_app
from support import history

SITE = "http://127.0.0.1:8000"
OPEN = {"GET /health", "GET /health/ready", "POST /session", "DELETE /session"}
PAGES = ("/", "/winners", "/explore", "/compare", "/benchmarks", "/runs", "/uncovered", "/releases", "/studies/0")


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def operations(api):
    """Every route in the OpenAPI document, so that a new one is checked without being listed here."""
    for path, methods in api.get("/openapi.json").json()["paths"].items():
        for method in methods:
            route = path.removeprefix("/api/v1")
            if f"{method.upper()} {route}" not in OPEN:
                yield method.upper(), "/".join("1" if "{" in part else part for part in route.split("/"))


def a_pin(store):
    return {"study": store.catalog().rows[0].id, "config": history.DEFAULT.to_json(), "reason": "steadier"}


def test_loopback_needs_no_set_up(api, store):
    assert api.get("/session").json() == {"name": getpass.getuser(), "role": "publish", "has_token": False}
    assert api.post("/pins", json=a_pin(store)).json()["who"] == getpass.getuser()


@pytest.mark.parametrize("host", ["localhost:9", "LOCALHOST", "127.0.0.1", "[::1]:8000"])
def test_any_loopback_name_and_port_is_answered_so_that_a_tunnel_works(api, host):
    assert api.get("/summary", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [{"Host": host} for host in ("rebound.test:8000", "localhost.rebound.test", "127.0.0.1.rebound.test", "")]
    + [{"X-Forwarded-For": "192.0.2.1"}],
    ids=str,
)
def test_without_tokens_another_name_or_a_proxy_is_refused_everywhere(api, headers):
    for method, path in [*operations(api), *(("GET", SITE + page) for page in PAGES)]:
        assert api.request(method, path, headers=headers).status_code == 403, path


def test_once_a_token_exists_every_route_needs_one(api, store):
    tokens.create(store, "ci", "publish")
    routes = list(operations(api))
    assert len(routes) > 20
    for method, path in routes:
        for headers in ({}, bearer("ft_wrong"), bearer(store.tokens.all()[0].hash)):
            assert api.request(method, path, headers=headers).status_code == 401, path
    for page in PAGES:
        assert api.get(SITE + page).headers["location"].startswith("/login?next=%2F"), page
    assert api.get(f"{SITE}/winners?kernel=rope").headers["location"] == "/login?next=%2Fwinners%3Fkernel%3Drope"
    assert [api.get(path).status_code for path in (f"{SITE}/login", "/health", "/health/ready")] == [200] * 3


def test_each_role_may_do_what_it_should_and_no_more(api, store):
    made = {role: tokens.create(store, f"the {role}er", role) for role in tokens.ROLES}
    for method, path in list(operations(api)):
        allowed = [role for role in made if api.request(method, path, headers=bearer(made[role])).status_code != 403]
        least = "read" if method == "GET" else "submit" if path in ("/batches", "/recordings") else "publish"
        assert allowed == list(tokens.ROLES[tokens.ROLES.index(least) :]), path
    assert api.post("/pins", json=a_pin(store), headers=bearer(made["publish"])).json()["who"] == "the publisher"


def test_a_public_server_is_closed_even_with_no_tokens(store):
    with TestClient(create_app(store, public=True), base_url=SITE) as client:
        assert client.get("/api/v1/summary").status_code == 401


def test_revoking_the_last_token_ends_its_sessions_and_leaves_the_server_closed(api, store):
    token = tokens.create(store, "ci", "read")
    api.post("/session", json={"token": token})
    assert api.get("/session").json()["name"] == "ci"
    store.tokens.revoke("ci")
    assert api.get("/session").status_code == 401
    assert api.get("/session", headers=bearer(token)).status_code == 401
    assert api.post("/session", json={"token": token}).status_code == 401


def test_a_session_cookie_is_not_the_token_and_dies_at_sign_out(api, store):
    token = tokens.create(store, "ci", "publish")
    cookie = api.post("/session", json={"token": f" {token}\n"}).headers["set-cookie"]
    assert token not in cookie and "HttpOnly" in cookie and "SameSite=lax" in cookie and "Secure" not in cookie
    assert api.post("/pins", json=a_pin(store), headers={"Origin": SITE}).status_code == 201
    assert api.delete("/session").status_code == 204
    assert api.get("/session", headers={"Cookie": cookie.partition(";")[0]}).status_code == 401
    behind_tls = {"Origin": "https://tune.test", "Host": "tune.test"}
    assert "Secure" in api.post("/session", json={"token": token}, headers=behind_tls).headers["set-cookie"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": SITE}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:8001"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ],
    ids=str,
)
def test_a_write_that_another_site_could_send_changes_nothing(api, store, headers, status):
    sent = {"Content-Type": "application/json", **headers}
    assert api.post("/pins", content=json.dumps(a_pin(store)), headers=sent).status_code == status
    assert store.rules.all() == []


def test_every_answer_has_the_policy_and_none_is_shared_with_other_sites(api):
    for response in (api.get(f"{SITE}/"), api.get("/summary"), api.get("/nothing"), api.post("/pins", content="x")):
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'; script-src 'self';" in policy and "frame-ancestors 'none'" in policy
        assert response.headers["x-content-type-options"] == "nosniff"
    preflight = api.options("/pins", headers={"Origin": "http://other.test", "Access-Control-Request-Method": "POST"})
    assert "access-control-allow-origin" not in preflight.headers


def test_the_api_document_pulls_nothing_from_another_host(api):
    assert "://" not in api.get("/openapi.json").text
    assert [api.get(SITE + path).status_code for path in ("/docs", "/redoc")] == [404, 404]
