"""A node's connection to a server. It translates httpx's errors into ours."""

import contextlib
import json
import os
import re
from typing import Self

import httpx

from fusetune.store import Added, Batch, wire
from fusetune_core.errors import FusetuneError, InputError

TIMEOUT = httpx.Timeout(60, connect=5)
MAX_ANSWER_BYTES = 2**20


class Unreachable(FusetuneError):
    """The server or its database is down or busy. The same request may be made again."""


class TooLarge(InputError):
    """The server, or a proxy before it, takes only smaller batches."""


class Client:
    """The token is FUSETUNE_TOKEN. Redirects are not followed, so it reaches no host but the one that was named."""

    def __init__(self, url: str) -> None:
        self.url = _address(url)
        token = os.environ.get("FUSETUNE_TOKEN", "").strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise InputError("FUSETUNE_TOKEN holds characters that no token has")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._http = httpx.Client(base_url=f"{self.url}/api/v1", headers=headers, timeout=TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def send(self, batch: Batch) -> Added:
        """Returns only once the server has committed the batch. A refusal raises InputError."""
        try:
            with self._http.stream("POST", "/batches", content=wire.dump_batch(batch)) as response:
                body = bytearray()
                for chunk in response.iter_bytes():
                    if len(body) + len(chunk) > MAX_ANSWER_BYTES:
                        raise InputError(f"{self.url} answered with more than the limit of {MAX_ANSWER_BYTES:,} bytes")
                    body += chunk
        except httpx.RequestError as error:
            raise Unreachable(f"cannot reach {self.url}: {str(error) or type(error).__name__}") from None
        status = response.status_code
        if status == 200:
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                counts = json.loads(body)
                added = Added(*(int(counts[name]) for name in Added._fields))
                if added.trials + added.duplicates == batch.trial_count:
                    return added
        try:
            detail = f"{json.loads(body)['detail']!s:.500}"
        except (ValueError, KeyError, TypeError, RecursionError):
            moved = response.headers.get("location")
            detail = f"it redirects to {moved:.200}" if moved else "that is not a fusetune server's answer"
        if batch.comparisons and "comparisons: Extra inputs" in detail:
            raise InputError(
                f"{self.url} runs a fusetune that is too old to take benchmarks. "
                "They stay in the local database: upgrade the server, then push again"
            )
        kind = Unreachable if status >= 500 or status in (408, 429) else TooLarge if status == 413 else InputError
        raise kind(f"{self.url} answered HTTP {status}: {detail}")


def _address(given: str) -> str:
    """One spelling for each server, because the store remembers by it what has been sent."""
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(given.strip())
        plain = not (url.userinfo or url.query or url.fragment) and "%" not in url.host
        if url.scheme in ("http", "https") and url.host and plain and 0 < (url.port or 80) < 2**16:
            return str(url).rstrip("/").removesuffix("/api/v1")
    raise InputError("a server's address is http(s)://HOST[:PORT], and its token goes in FUSETUNE_TOKEN")
