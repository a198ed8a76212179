"""A node's connection to a server. It translates httpx's errors into ours."""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, Self

import httpx

from fusetune.plan.jobs import Tuned
from fusetune.stats.chronology import SKEW_SECONDS
from fusetune.store import MAX_PAGE, Added, Batch, short_id, wire
from fusetune.store.pushed import Pushed, Receipt, dump_pushed
from fusetune_core import shapes
from fusetune_core.errors import FusetuneError, InputError
from fusetune_core.types import Device, Environment, Problem

TIMEOUT = httpx.Timeout(60, connect=5)
MAX_ANSWER_BYTES = 2**20
MAX_PAGE_BYTES = 64 * 2**20

_MALFORMED = (ValueError, KeyError, TypeError, OverflowError, RecursionError)


class Unreachable(FusetuneError):
    """The server or its database is down or busy. The same request may be made again."""


class TooLarge(InputError):
    """The server, or a proxy before it, takes only smaller batches."""


class _Answer(NamedTuple):
    response: httpx.Response
    body: bytes

    def json(self) -> Any:
        """Raises ValueError unless the server did what was asked."""
        if self.response.status_code != 200:
            raise ValueError
        return json.loads(self.body)


class Client:
    """The token is FUSETUNE_TOKEN. Redirects are not followed, so it reaches no host but the one that was named."""

    def __init__(self, url: str) -> None:
        self.url = _address(url)
        token = os.environ.get("FUSETUNE_TOKEN", "").strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise InputError("FUSETUNE_TOKEN holds characters that no token has")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._http = httpx.Client(base_url=f"{self.url}/api/v1", headers=headers, timeout=TIMEOUT)
        self.clock_error = 0.0  # seconds by which this machine's clock is ahead of the server's, if they disagree

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def send(self, batch: Batch) -> Added:
        """Returns only once the server has committed the batch. A refusal raises InputError."""
        answer = self._ask("POST", "/batches", content=wire.dump_batch(batch))
        with contextlib.suppress(*_MALFORMED):
            counts = answer.json()
            added = Added(*(int(counts[name]) for name in Added._fields))
            if added.trials + added.duplicates == batch.trial_count:
                return added
        if batch.comparisons and b"comparisons: Extra inputs" in answer.body:
            raise InputError(
                f"{self.url} runs a fusetune that is too old to take benchmarks. "
                "They stay in the local database: upgrade the server, then push again"
            )
        raise self._refusal(answer)

    def send_recording(self, pushed: Pushed) -> Receipt:
        answer = self._ask("POST", "/recordings", content=dump_pushed(pushed))
        with contextlib.suppress(*_MALFORMED):
            receipt = answer.json()
            return Receipt(str(receipt["id"]), *(int(receipt[name]) for name in Receipt._fields[1:]))
        raise self._refusal(answer, of_recordings=True)

    def uncovered(self, device: Device) -> bytes:
        """What the live release does not cover on a device, as a recording."""
        answer = self._ask("GET", "/uncovered.jsonl", shapes.MAX_BYTES, params={"device": short_id(device.key)})
        if answer.response.status_code == 200 and "ndjson" in answer.response.headers.get("content-type", ""):
            return answer.body
        raise self._refusal(answer, of_recordings=True)

    def count_uncovered(self) -> int:
        """On every device."""
        answer = self._ask("GET", "/uncovered", MAX_PAGE_BYTES, params={"limit": 1})
        with contextlib.suppress(*_MALFORMED):
            return int(answer.json()["total"])
        raise self._refusal(answer, of_recordings=True)

    def winners(self, device: Device) -> Iterator[Tuned]:
        """The server's studies on a device that have a winner."""
        for offset in itertools.count(0, MAX_PAGE):
            wanted = {"device": short_id(device.key), "offset": offset, "limit": MAX_PAGE}
            answer = self._ask("GET", "/studies", MAX_PAGE_BYTES, params=wanted)
            try:
                rows = answer.json()["items"]
                yield from [_tuned(row, device) for row in rows if row["decision"]]
            except _MALFORMED:
                raise self._refusal(answer) from None
            if len(rows) < MAX_PAGE:
                return

    def _ask(self, method: str, path: str, limit: int = MAX_ANSWER_BYTES, **request: Any) -> _Answer:
        try:
            with self._http.stream(method, path, **request) as response:
                self._compare_clocks(response)
                body = bytearray()
                for chunk in response.iter_bytes():
                    if len(body) + len(chunk) > limit:
                        raise InputError(f"{self.url} answered with more than the limit of {limit:,} bytes")
                    body += chunk
        except httpx.RequestError as error:
            raise Unreachable(f"cannot reach {self.url}: {str(error) or type(error).__name__}") from None
        return _Answer(response, bytes(body))

    def _compare_clocks(self, response: httpx.Response) -> None:
        with contextlib.suppress(*_MALFORMED):
            ahead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp()
            self.clock_error = ahead if abs(ahead) > SKEW_SECONDS else 0.0

    def _refusal(self, answer: _Answer, *, of_recordings: bool = False) -> FusetuneError:
        status = answer.response.status_code
        try:
            detail = f"{json.loads(answer.body)['detail']!s:.500}"
        except _MALFORMED:
            moved = answer.response.headers.get("location")
            detail = f"it redirects to {moved:.200}" if moved else "that is not a fusetune server's answer"
        if of_recordings and status == 404:
            detail += ". If the address is right, the server is too old to take recordings: upgrade it"
        kind = Unreachable if status >= 500 or status in (408, 429) else TooLarge if status == 413 else InputError
        return kind(f"{self.url} answered HTTP {status}: {detail}")


def _tuned(row: Any, device: Device) -> Tuned:
    return Tuned(
        Problem.from_json(row["problem"]), device, Environment.from_json(row["environment"]), bool(row["stale"])
    )


def _address(given: str) -> str:
    """One spelling for each server, because the store remembers by it what has been sent."""
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(given.strip())
        plain = not (url.userinfo or url.query or url.fragment) and "%" not in url.host
        if url.scheme in ("http", "https") and url.host and plain and 0 < (url.port or 80) < 2**16:
            return str(url).rstrip("/").removesuffix("/api/v1")
    raise InputError("a server's address is http(s)://HOST[:PORT], and its token goes in FUSETUNE_TOKEN")
