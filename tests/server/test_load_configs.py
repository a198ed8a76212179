"""`fk.load_configs(url)` against servers that misbehave on purpose. test_releases.py has it against the real one."""

import contextlib
import gzip
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch.distributed as dist

import fusetune_kernels as fk
from fusetune_core.errors import FusetuneWarning, InputError, TableError
from fusetune_core.table import Ban, Table
from fusetune_core.types import Config
from fusetune_kernels.runtime import fetch, tables
from support.adopting import Job
from support.ranks import on_ranks

LATEST = "/api/v1/releases/latest/table"
OLD, NEW = (Table(bans=[Ban("rope", Config.of(name))]) for name in ("old", "new"))


@contextlib.contextmanager
def stand_in(answer):
    """A server on loopback. `answer(request)` gives (status, headers, body); a body may be an iterator of chunks."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self)
            status, headers, body = server.answer(self)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                for chunk in [body] if isinstance(body, bytes) else body:
                    self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def holding(table):
    def answer(request):
        unchanged = request.headers["If-None-Match"] == f'"{table.sha256}"'
        return (304, {}, b"") if unchanged else (200, {}, table.dumps().encode())

    return answer


def in_use():
    return tables.loaded() and tables.loaded().table.sha256


def test_a_copy_is_revalidated_replaced_and_used_while_the_server_is_down():
    with stand_in(holding(OLD)) as server:
        for _ in range(2):
            fk.load_configs(server.url)
            assert in_use() == OLD.sha256
        assert [(r.path, r.headers["If-None-Match"]) for r in server.requests] == [
            (LATEST, None),
            (LATEST, f'"{OLD.sha256}"'),
        ]
        server.answer = holding(NEW)
        fk.load_configs(server.url + "/")
    fk.load_configs(None)
    with pytest.warns(FusetuneWarning, match="local copy"):
        fk.load_configs(server.url)
    assert in_use() == NEW.sha256


def trickle():
    for _ in range(600):
        time.sleep(0.1)
        yield b" "


BROKEN = {
    "an error": lambda _: (503, {}, b"<html>"),
    "half a table": lambda _: (200, {}, NEW.dumps().encode()[:-30]),
    "a proxy's page": lambda _: (200, {}, b"<html>"),
    "bad gzip": lambda _: (200, {"Content-Encoding": "gzip"}, b"not gzip"),
    "a gzip bomb": lambda _: (
        200,
        {"Content-Encoding": "gzip"},
        gzip.compress(b" " * 2**24 + NEW.dumps().encode(), mtime=0),
    ),
    "a trickle": lambda _: (200, {}, trickle()),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_server_gives_the_copy_or_a_clear_error(fault, monkeypatch):
    with stand_in(holding(OLD)) as server:
        fk.load_configs(server.url)
        monkeypatch.setattr(fetch, "TIMEOUT_S", 0.5)
        monkeypatch.setattr(fetch, "MAX_BYTES", 2**20)
        server.answer = BROKEN[fault]
        with pytest.warns(FusetuneWarning, match="local copy"):
            fk.load_configs(server.url)
        with pytest.raises(TableError, match="no local copy"):
            fk.load_configs(f"{server.url}/api/v1/releases/3/table")
    assert in_use() == OLD.sha256


def test_a_refusal_is_not_hidden_by_the_copy():
    with stand_in(holding(OLD)) as server:
        fk.load_configs(server.url)
        server.answer = lambda _: (401, {}, b'{"detail": "was revoked\\u001b"}')
        with pytest.raises(TableError, match=r"HTTP 401: was revoked$"):
            fk.load_configs(server.url)


def test_a_damaged_copy_is_replaced_and_an_unwritable_cache_only_warns(tmp_path, monkeypatch):
    with stand_in(holding(OLD)) as server:
        fk.load_configs(server.url)
        (copy,) = (tmp_path / "cache").rglob("*.json")
        copy.write_text(OLD.dumps()[:40])
        fk.load_configs(server.url)
        assert copy.read_text() == OLD.dumps()
        fk.load_configs(None)
        monkeypatch.setenv("XDG_CACHE_HOME", str(copy))
        with pytest.warns(FusetuneWarning, match="no local copy"):
            fk.load_configs(server.url)
    assert in_use() == OLD.sha256


def test_sha256_refuses_other_content_and_needs_no_server_once_it_has_a_copy():
    with stand_in(holding(OLD)) as server:
        with pytest.raises(TableError, match=f"has sha256 {OLD.sha256}"):
            fk.load_configs(server.url, sha256=NEW.sha256)
        with pytest.raises(TableError, match="64 hexadecimal"):
            fk.load_configs(server.url, sha256="../../tokens")
        assert not in_use()
        fk.load_configs(server.url)
        fk.load_configs(server.url, sha256=OLD.sha256.upper())
        server.answer = holding(NEW)
        fk.load_configs(server.url)
    fk.load_configs(server.url, sha256=OLD.sha256)
    assert in_use() == OLD.sha256


def test_the_token_goes_only_to_the_api_of_the_host_that_was_named(monkeypatch):
    monkeypatch.setenv("FUSETUNE_TOKEN", "secret\n")
    with stand_in(holding(OLD)) as other, stand_in(None) as named:
        moves = {LATEST: "/api/v1/moved", "/api/v1/moved": other.url + LATEST}
        named.answer = lambda request: (302, {"Location": moves[request.path]}, b"")
        fk.load_configs(named.url)
        fk.load_configs(f"{other.url}/files/configs.json?signature=s")
    assert [request.headers["Authorization"] for request in named.requests] == ["Bearer secret"] * 2
    assert [request.headers["Authorization"] for request in other.requests] == [None] * 2
    assert "signature" not in tables.loaded().name


def test_a_redirect_cannot_leave_http():
    with stand_in(None) as server:
        server.answer = lambda _: (302, {"Location": server.url.replace("http", "ftp")}, b"")
        with pytest.raises(TableError, match="from http to ftp"):
            fk.load_configs(server.url)


@pytest.mark.parametrize("url", ["http://", "http://[::1", "http://127.0.0.1:x", "http://me:hunter2@127.0.0.1:0"])
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(TableError, match="a table's URL is") as raised:
        fk.load_configs(url)
    assert "hunter2" not in str(raised.value)


def load_on_a_rank(source, cache, members=None):
    group = dist.group.WORLD if members is None else dist.new_group(members)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", cache)
            fk.load_configs(source, group=group)
        return in_use()
    except InputError as error:
        return str(error)
    finally:
        fk.load_configs(None)


def test_all_ranks_get_rank_0s_table_although_someone_publishes_meanwhile(tmp_path):
    with stand_in(lambda request: holding(OLD if len(server.requests) == 1 else NEW)(request)) as server:
        assert on_ranks(4, load_on_a_rank, server.url, str(tmp_path)) == [OLD.sha256] * 4
    assert len(server.requests) == 1


def test_a_url_and_a_file_are_layered_on_every_rank(tmp_path):
    NEW.write(tmp_path / "mine.json")
    with stand_in(holding(OLD)) as server:
        results = on_ranks(4, load_on_a_rank, [server.url, tmp_path / "mine.json"], str(tmp_path))
    assert (results, len(server.requests)) == ([Table(bans=OLD.bans + NEW.bans).sha256] * 4, 1)


def test_under_tune_exec_a_url_is_fetched_before_the_first_launch(tmp_path):
    pytest.importorskip("triton")
    NEW.write(tmp_path / "mine.json")
    (tmp_path / "job.py").write_text("""
import sys, triton
@triton.autotune([triton.Config({})], key=[])
@triton.jit
def kernel(x): pass
print(sys.modules["fusetune_kernels.runtime.tables"].loaded().name)
""")
    with stand_in(holding(OLD)) as server:
        done = Job(tmp_path).tune("exec", "--configs", server.url, "--configs", "mine.json", sys.executable, "job.py")
    assert (done.stdout, len(server.requests)) == (f"{server.url} + {tmp_path}/mine.json\n", 1)


def test_a_failure_on_rank_0_raises_on_every_rank(tmp_path):
    errors = on_ranks(4, load_on_a_rank, str(tmp_path / "missing.json"), str(tmp_path))
    assert len(set(errors)) == 1
    assert "rank 0 of the group could not load the table: cannot read" in errors[0]


def test_a_group_need_not_hold_global_rank_0(tmp_path):
    NEW.write(tmp_path / "table.json")
    results = on_ranks(4, load_on_a_rank, tmp_path / "table.json", str(tmp_path), [1, 3])
    assert results[1::2] == [NEW.sha256] * 2
    assert all("is not in the group" in result for result in results[::2])
