"""`tune serve`, `tune token` and `tune push`."""

import json
import re
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fusetune import cli
from fusetune.store import open_store
from support import history
from support.server import Server

ROOT = Path(__file__).parents[2]


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["tune", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_the_server_starts_on_an_empty_database_and_stops_quietly(tmp_path, how, status):
    with Server(tmp_path / "new.db") as server, server.client() as api:
        assert api.get(f"{server.url}/").status_code == 200
        assert server.announced.endswith(f"Created a new, empty database at {tmp_path / 'new.db'}\n")
        assert (server.kill(how), server.log().strip()) == (status, "")


def test_making_a_token_says_when_it_made_the_database_too(database_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        cli.build()(["token", "create", name, "--db", database_url.removeprefix(f"{tmp_path}/")], standalone_mode=False)
    printed = capsys.readouterr()
    (place,) = re.findall(r"Created a new, empty database at (.*)", printed.err)
    assert place == re.sub(r":\w+@(.*)\?.*", r":***@\1", database_url)
    assert [line[:3] for line in printed.out.splitlines()] == ["ft_"] * 2


def test_a_bad_prefix_is_refused_and_no_database_is_made(tune, tmp_path, monkeypatch):
    assert "with no host" in tune("serve", "--port", 0, "--root-path", "https://tune.test/team", status=2)
    monkeypatch.setenv("FUSETUNE_ROOT_PATH", "runs")
    assert "/runs overlaps" in tune("serve", "--port", 0, status=2)
    assert list(tmp_path.iterdir()) == []


def test_a_port_in_use_is_named_and_no_database_is_made(tune, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in tune("serve", "--port", port, status=2)
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_is_not_our_database_is_refused_and_left_alone(tune, tmp_path):
    (tmp_path / "notes.db").write_text("not a database\n" * 100)
    assert "not a fusetune database" in tune("serve", "--db", "notes.db", "--port", 0, status=2)
    assert (tmp_path / "notes.db").read_text() == "not a database\n" * 100


def test_another_address_is_refused_without_a_valid_token(tune, tmp_path):
    assert "tune token create" in tune("serve", "--host", "0.0.0.0", "--port", 0, status=2)
    assert list(tmp_path.iterdir()) == []
    tune("token", "create", "gone")
    tune("token", "revoke", "gone")
    assert "tune token create" in tune("serve", "--host", "0.0.0.0", "--port", 0, status=2)


def test_tokens_are_shown_once_and_stored_hashed(tune, tmp_path):
    assert "Did you mean 'publish'" in tune("token", "create", "ci", "--role", "pubish", status=2)
    assert "printable" in tune("token", "create", "a\nb", status=2)
    assert list(tmp_path.iterdir()) == []
    token = tune("token", "create", "ci", "--role", "Submit").strip()
    assert len(token) > 40 and all(token.encode() not in path.read_bytes() for path in tmp_path.iterdir())
    assert "already named 'ci'" in tune("token", "create", "ci", status=2)
    assert "no token in use" in tune("token", "revoke", "cj", status=2)
    tune("token", "revoke", "ci")
    (listed,) = json.loads(tune("token", "list", "--json"))
    assert (listed["name"], listed["role"]) == ("ci", "submit") and listed["revoked"] >= listed["created"]
    assert "submit" in tune("token", "list")


def test_push_sends_what_is_left_and_says_what_it_could_not(tune, monkeypatch):
    with open_store("fusetune.db", create=True) as node:
        history.fill(node, 5)
    token = tune("token", "create", "node", "--role", "submit", "--db", "server.db").strip()
    assert "name the server" in tune("push", status=2)
    with Server("server.db", root_path="/team/tuning") as server:
        assert server.announced == f"Serving {server.url}/ (a token is needed). Ctrl-C stops it.\n"
        assert "set FUSETUNE_TOKEN" in tune("push", server.url, status=2)
        monkeypatch.setenv("FUSETUNE_TOKEN", token)
        assert "60 trials are left" in tune("push", f"{server.url}/elsewhere", status=2)
        assert "stored 60 trials" in tune("push", server.url)
        assert "No trials are left" in tune("push", "--server", f"{server.url}/")
        monkeypatch.setenv("FUSETUNE_SERVER", server.url)
        assert json.loads(tune("push", "--all", "--json")) == {"server": server.url, "stored": 0, "duplicates": 60}
    assert "cannot reach" in tune("push", "--all", status=1)


def test_a_node_sends_without_the_servers_packages():
    heavy = "{'fastapi', 'jinja2', 'plotly', 'torch'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, fusetune.remote; assert not {heavy} & {{*sys.modules}}"], check=True
    )


def test_the_slim_servers_requirements_agree_with_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    slim = {line for line in (ROOT / "server/requirements.txt").read_text().splitlines() if not line.startswith("#")}
    assert slim <= {*project["dependencies"], *project["optional-dependencies"]["postgres"]}
