"""Fetches a table over HTTP, and keeps a local copy so that a job still starts while the server is down."""

import contextlib
import hashlib
import http.client
import json
import os
import re
import threading
import time
import urllib.error
import urllib.request
import zlib
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fusetune_core.errors import InputError, TableError
from fusetune_core.table import MAX_BYTES, Table
from fusetune_kernels.runtime.warnings import warn_once

TIMEOUT_S = 10.0  # for the whole exchange, name lookup and redirects included


class _NoAnswer(Exception):
    """The server is down, slow or broken, as opposed to refusing."""


def shown(url: str) -> str:
    """A URL without its query, which may be a signature."""
    return url.partition("?")[0]


def fetch(source: str, sha256: str | None = None) -> Table:
    """The table at a URL. A server's own address means its latest release, or the one whose hash is `sha256`."""
    url = _table_url(source, sha256 or "latest")
    copy = _read_copy(url)
    if sha256 is not None:
        for held in (copy, _read_copy(_table_url(source, "latest"))):
            if held is not None and held.sha256 == sha256:
                if held is not copy:
                    _keep_copy(url, held)
                return held
    try:
        table = _in_time(url, copy)
    except _NoAnswer as error:
        failure = f"cannot fetch {shown(source)} ({error})"
        if copy is None:
            raise TableError(f"{failure}, and there is no local copy") from None
        warn_once(url, f"{failure}, so the local copy {_copy_path(url)} is used")
        return copy
    if table is not copy and sha256 in (None, table.sha256):
        _keep_copy(url, table)
    return table


def _table_url(source: str, release: str) -> str:
    try:
        parts = urlsplit(source)
        usable = bool(parts.hostname) and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", source):
        raise TableError(
            "a table's URL is http(s)://HOST[:PORT][/PATH], with no spaces; a token goes in FUSETUNE_TOKEN"
        )
    if parts.path == "" or parts.path.endswith("/"):
        return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}/api/v1/releases/{release}/table"
    return source


def _copy_path(url: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "fusetune", "tables", f"{hashlib.sha256(url.encode()).hexdigest()[:32]}.json")


def _read_copy(url: str) -> Table | None:
    try:
        return Table.read(_copy_path(url))
    except TableError:
        return None


def _keep_copy(url: str, table: Table) -> None:
    path = _copy_path(url)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        table.write(path)
    except (OSError, InputError) as error:
        warn_once(path, f"no local copy of {shown(url)} is kept ({error}). Set XDG_CACHE_HOME to a writable folder")


def _in_time(url: str, copy: Table | None) -> Table:
    """On a thread, because a socket's timeout bounds neither a name lookup nor an answer that trickles in."""
    answer: Future[bytes | None] = Future()

    def download() -> None:
        try:
            answer.set_result(_download(url, copy))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=download, name="fusetune-fetch", daemon=True).start()
    try:
        raw = answer.result(TIMEOUT_S)
    except TimeoutError:
        raise _NoAnswer(f"no answer within {TIMEOUT_S:g} s") from None
    except TableError:
        raise
    except (OSError, ValueError, http.client.HTTPException, zlib.error) as error:
        raise _NoAnswer(getattr(error, "reason", error)) from None
    if raw is None and copy is not None:
        return copy
    try:
        return Table.loads(raw or b"", "its answer")
    except TableError as error:
        hint = "" if "/api/v1/" in url else ". A server's address under a path ends in a slash"
        raise _NoAnswer(f"{error}{hint}") from None


def _download(url: str, copy: Table | None) -> bytes | None:
    """The body, or None if the server holds what `copy` does."""
    deadline = time.monotonic() + TIMEOUT_S
    request = urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})
    if copy is not None:
        request.add_header("If-None-Match", f'"{copy.sha256}"')
    token = os.environ.get("FUSETUNE_TOKEN", "").strip()
    if token and "/api/v1/" in urlsplit(url).path:  # a plain file server has no business seeing it
        if not re.fullmatch(r"[!-~]+", token):
            raise TableError("FUSETUNE_TOKEN holds characters that no token has")
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.build_opener(_Redirects).open(request, timeout=TIMEOUT_S) as response:
            return _body(response, deadline)
    except urllib.error.HTTPError as refusal:
        with refusal:
            if refusal.code == 304:
                return None
            reason = f"HTTP {refusal.code}{_detail(refusal)}"
        if refusal.code >= 500 or refusal.code in (408, 429):
            raise _NoAnswer(reason) from None
        raise TableError(f"cannot fetch {shown(url)}: {reason}") from None


def _body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    """At most one byte more than a table may hold, however well the answer was compressed."""
    unzip = zlib.decompressobj(wbits=31) if response.headers.get("Content-Encoding") == "gzip" else None
    body = bytearray()
    while len(body) <= MAX_BYTES and (chunk := response.read1(2**16)):
        if time.monotonic() > deadline:
            raise TimeoutError
        body += unzip.decompress(chunk, MAX_BYTES + 1 - len(body)) if unzip else chunk
    return bytes(body)


def _detail(refusal: urllib.error.HTTPError) -> str:
    with contextlib.suppress(Exception):  # an error's body may be anything at all
        return ": " + "".join(filter(str.isprintable, json.loads(refusal.read(4096))["detail"]))
    return ""


class _Redirects(urllib.request.HTTPRedirectHandler):
    """The token follows a redirect only within one scheme, host and port, and HTTPS is never given up."""

    def redirect_request(
        self, req: urllib.request.Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        old, new = urlsplit(req.full_url), urlsplit(newurl)
        if new.scheme not in ("https", old.scheme):
            fp.close()
            raise TableError(f"{shown(req.full_url)} redirects from {old.scheme} to {new.scheme}, which is refused")
        following = super().redirect_request(req, fp, code, msg, headers, newurl)
        if following and old[:2] == new[:2] and (token := req.get_header("Authorization")):
            following.add_unredirected_header("Authorization", token)
        return following
