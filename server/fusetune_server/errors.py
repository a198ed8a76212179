"""Turns failures into answers: `{"detail": text}` under /api and at /metrics, and a page elsewhere."""

import logging
from collections.abc import Mapping
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fusetune.store import Conflict, NotFound, StoreError
from fusetune_core.errors import InputError
from fusetune_server import metrics, pages
from fusetune_server.prefix import route_path

_log = logging.getLogger("uvicorn.error")


def install(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    def refused(request: Request, error: HTTPException) -> Response:
        return _answer(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(InputError)
    def bad_input(request: Request, error: InputError) -> Response:
        status = 404 if isinstance(error, NotFound) else 409 if isinstance(error, Conflict) else 400
        return _answer(request, status, str(error))

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]  # its input is left out: it may be a token, or not be JSON
        return _answer(request, 422, f"{'.'.join(map(str, fault['loc'])):.200}: {fault['msg']}")

    @app.exception_handler(StoreError)
    def unavailable(request: Request, error: StoreError) -> Response:
        _log.warning("%s", error)  # it names the database, which a caller with no token must not learn
        return _answer(request, 503, "the database is not available; the server's log says why", {"Retry-After": "5"})

    @app.exception_handler(ClientDisconnect)
    def gone(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)


def _answer(request: Request, status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    message = message.encode(errors="backslashreplace").decode()
    path, query = request.scope["path"], request.scope["query_string"].decode(errors="replace")
    if (route := route_path(request.scope)).startswith("/api/") or route == metrics.PATH:
        return JSONResponse({"detail": message}, status, headers)
    if status == 401:
        wanted = urlencode({"next": f"{path}?{query}" if query else path})
        return RedirectResponse(f"{request.scope['root_path']}/login?{wanted}", 303)
    page: Response = pages.error_page(request, status, message)
    page.headers.update(headers or {})
    return page
