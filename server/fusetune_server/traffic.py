"""Counts what this process has been asked, for /metrics. No label takes its value from a caller's text."""

import time
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fusetune.store import Added
from fusetune_server.api import PREFIX
from fusetune_server.guards import BATCH_PATH
from fusetune_server.prefix import route_path

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)


class Traffic:
    """One application's counters, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fusetune_{name}", meaning, labels, registry=registry)

        self._requests = counter("http_requests", "Requests answered.", "method", "route", "status")
        self._seconds = Histogram(
            "fusetune_http_request_duration_seconds",
            "Time from a request's headers to the end of its answer.",
            ("method", "route"),
            buckets=_BUCKETS,
            registry=registry,
        )
        self._batches = counter("batches_received", "Batches from nodes that were stored.")
        self._refused = counter("batches_refused", "Batches from nodes that were not stored.", "status")
        self._trials = counter("trials_received", "Trials in those batches that were new.")
        self._duplicates = counter("duplicate_trials_received", "Trials in those batches that were already stored.")
        for status in (400, 401, 403, 409, 413, 503):  # `increase` misses the first event of a series that was absent
            self._refused.labels(status)

    def stored(self, added: Added) -> None:
        self._batches.inc()
        self._trials.inc(added.trials)
        self._duplicates.inc(added.duplicates)

    def answered(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope.get("sent_method", scope["method"])
        labels = method if method in HTTPMethod.__members__ else "other", _template(scope)
        self._requests.labels(*labels, status).inc()
        self._seconds.labels(*labels).observe(seconds)
        if (method, route_path(scope)) == ("POST", BATCH_PATH) and status != 200:
            self._refused.labels(status).inc()


def _template(scope: Scope) -> str:
    """As in `/api/v1/studies/{study}`. Only some versions of FastAPI put a router's prefix in its routes' paths."""
    if "route" not in scope:
        return "unmatched"
    path = scope["route"].path.removeprefix(PREFIX)
    return PREFIX + path if route_path(scope).startswith(PREFIX) else path


class Counting:
    """Tells `traffic` of every request."""

    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app, self._traffic = app, traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status, began = 500, time.perf_counter()  # what an exception that passes through here becomes

        async def watched(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            self._traffic.answered(scope, status, time.perf_counter() - began)
