"""Checks on every request before it is routed, and the headers on every answer."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fusetune.store import wire
from fusetune_server.prefix import route_path

MAX_BODY_BYTES = 64 * 2**10  # for all but the uploads
BATCH_PATH = "/api/v1/batches"
_UPLOADS = (BATCH_PATH, "/api/v1/recordings")

# Plotly writes style attributes, and draws its "download as PNG" through blob: and data: images. It needs no eval.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "font-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guards:
    """Refuses writes that another site asked for, and bodies that are not JSON or are past the limit."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        limit = wire.MAX_BYTES if route_path(scope) in _UPLOADS else MAX_BODY_BYTES
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:  # a chunked body declares no length
                raise _too_large(limit)
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if refusal := _refusal(scope["method"], Headers(scope=scope), limit):
            await JSONResponse({"detail": refusal.detail}, refusal.status_code)(scope, receive, with_headers)
        else:
            await self._app(scope, counted, with_headers)


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"the body is larger than this route's limit of {limit:,} bytes")


def _refusal(method: str, headers: Headers, limit: int) -> HTTPException | None:
    if method in ("GET", "HEAD", "OPTIONS"):
        return None
    if _from_another_site(headers):
        return HTTPException(403, "a page of another site may not write here")
    length = int(headers.get("content-length", 0))
    if length > limit:
        return _too_large(limit)
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if (length or "transfer-encoding" in headers) and media_type != "application/json":
        return HTTPException(415, "the body must be JSON, sent with `Content-Type: application/json`")
    return None


def _from_another_site(headers: Headers) -> bool:
    """Pages cannot forge these headers. Browsers send the first only to HTTPS and loopback; scripts send neither."""
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    if "origin" not in headers:
        return False
    try:
        return urlsplit(headers["origin"]).netloc.lower() != headers.get("host", "").lower()
    except ValueError:
        return True
