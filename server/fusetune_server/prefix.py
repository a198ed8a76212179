"""Serving under a path prefix, behind a proxy that either strips it or passes it on."""

import re
from collections.abc import Iterable

from starlette.types import ASGIApp, Receive, Scope, Send

from fusetune_core.errors import InputError

_SEGMENT = re.compile(r"(?!\.\.?$)[A-Za-z0-9._~-]+")  # nothing that a URL, a cookie or HTML would have to escape
_MAX_LENGTH = 200


def normalize(given: str, routes: Iterable[str]) -> str:
    """Returns `/a/b`, or the empty string for no prefix. `routes` are the application's own paths."""
    segments = [segment for segment in given.strip().split("/") if segment]
    if len(given) > _MAX_LENGTH or not all(map(_SEGMENT.fullmatch, segments)):
        raise InputError(
            f"--root-path is a path such as /team/tuning, with no host: up to {_MAX_LENGTH} letters, digits and "
            f"`-._~` between slashes. It cannot be {given!r:.80}"
        )
    prefix = "".join(f"/{segment}" for segment in segments)
    for route in routes:
        fixed = route.partition("{")[0].rstrip("/")
        if prefix and fixed and (_is_under(prefix, fixed) or _is_under(fixed, prefix)):
            raise InputError(
                f"--root-path {prefix} overlaps the server's own {fixed}, so a request could mean either. "
                f"Choose another, such as /fusetune{prefix}"
            )
    return prefix


def route_path(scope: Scope) -> str:
    """A request's path without the prefix."""
    return scope["path"].removeprefix(scope["root_path"])


def _is_under(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")


class Prefix:
    """Gives every request the prefix as its `root_path`, and a `path` that starts with it."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            before = "" if _is_under(path, self._prefix) else self._prefix
            after = "/" if path == self._prefix else ""
            scope = {**scope, "root_path": self._prefix, "path": before + path + after}
            if raw := scope.get("raw_path"):
                scope["raw_path"] = before.encode() + raw + after.encode()
        await self._app(scope, receive, send)
