"""Sign-ins are kept in the database, and a browser's cookies for several servers do not disturb each other."""

from http.cookiejar import CookieJar

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import select

from fusetune.remote import tokens
from fusetune.store import open_store, schema, sign_ins
from fusetune_server.app import create_app
from support.server import Server


def visit(jar, store, port=8000, root_path="", host=None):
    """A new application, as after a restart, and a browser that keeps its cookies in `jar`."""
    url, headers = f"http://127.0.0.1:{port}{root_path}/api/v1", {"Host": host} if host else {}
    client = TestClient(create_app(store, root_path=root_path), base_url=url, headers=headers)
    client.cookies = jar
    return client


def name(client):
    return client.get("/session").json().get("name")


def rows(store):
    with store._database.read() as connection:
        return connection.execute(select(schema.sign_ins)).all()


def test_a_sign_in_holds_in_another_process_on_another_port_until_it_ends_there(database_url):
    jar = CookieJar()
    with open_store(database_url, create=True) as first, open_store(database_url, write=True) as second:
        token, revision = tokens.create(first, "ana", "read"), first.revision()
        one, other = visit(jar, first), visit(jar, second, 8001)
        one.post("/session", json={"token": token})
        (cookie,) = jar
        assert [row.hash for row in rows(first)] == [tokens.digest(cookie.value)]
        assert name(other) == "ana"
        assert one.get("/session", headers={"Cookie": f"{cookie.name}={rows(first)[0].hash}"}).status_code == 401
        other.delete("/session")
        assert (name(one), rows(first), first.revision()) == (None, [], revision)


def test_a_sign_in_outlives_a_killed_server_and_ends_with_its_token(store):
    token = tokens.create(store, "ana", "read")
    with Server(store.name) as server, server.client() as browser:
        browser.post("/session", json={"token": token}).raise_for_status()
        server.kill()
        server.start()
        assert name(browser) == "ana"
        store.tokens.revoke("ana")
        tokens.create(store, "ana", "publish")
        assert browser.get("/session").status_code == 401


def test_signing_in_again_on_a_replica_replaces_who_one_was(store):
    jar = CookieJar()
    one, other = visit(jar, store), visit(jar, store, 8001)
    one.post("/session", json={"token": tokens.create(store, "admin", "publish")})
    other.post("/session", json={"token": tokens.create(store, "guest", "read")})
    assert [name(one), name(other), len(rows(store))] == ["guest", "guest", 1]


@pytest.mark.parametrize(
    "addresses",
    [
        [{"port": 8000, "host": "127.0.0.1"}, {"port": 8001, "host": "127.0.0.1"}],
        [{"host": "127.0.0.1:81"}, {"host": "127.0.0.1:82"}],
        [{"root_path": ""}, {"root_path": "/team"}],
    ],
    ids=["own ports", "mapped ports", "prefixes"],
)
def test_two_servers_on_one_host_do_not_sign_each_other_out(store, tmp_path, addresses):
    jar = CookieJar()
    with open_store(tmp_path / "other.db", create=True) as second:
        one, other = visit(jar, store, **addresses[0]), visit(jar, second, **addresses[1])
        one.post("/session", json={"token": tokens.create(store, "ana", "read")})
        other.post("/session", json={"token": tokens.create(second, "bo", "read")})
        assert [name(one), name(other)] == ["ana", "bo"]
        other.delete("/session")
        assert [name(one), name(other)] == ["ana", None]


def test_sign_ins_expire_and_one_token_cannot_crowd_out_another(database_url, monkeypatch):
    monkeypatch.setattr(sign_ins, "MAX_PER_TOKEN", 2)
    with open_store(database_url, create=True) as store:
        for each in ("quiet", "busy"):
            store.tokens.add(each, name=each, role="read")
        store.sign_ins.begin("kept", "quiet", seconds=1000)
        store.sign_ins.begin("late", "quiet", seconds=-1)
        assert store.sign_ins.find(["late"]) == {}
        for key in "abc":
            store.sign_ins.begin(key, "busy", seconds=1000)
        assert store.sign_ins.find(["kept", *"abc"]) == {"kept": "quiet", "b": "busy", "c": "busy"}
        assert len(rows(store)) == 3
