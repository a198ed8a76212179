"""Puts the application together."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from typing import Any

import anyio
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware

from fusetune.store import Store
from fusetune_server import api, errors, metrics, pages, prefix
from fusetune_server.guards import Guards
from fusetune_server.head import Head
from fusetune_server.traffic import Counting, Traffic

BATCHES_AT_ONCE = 4  # being parsed and stored; the rest wait unread, which bounds memory and leaves threads for pages


def check_root_path(given: str) -> str:
    """The prefix in its one spelling. Raises InputError if the application cannot be served under it."""
    return prefix.normalize(given, [api.PREFIX, metrics.PATH, *(getattr(r, "path", "") for r in pages.router.routes)])


def create_app(store: Store, *, public: bool = False, root_path: str = "") -> FastAPI:
    """`public` says that other machines can connect, so that a caller always needs a token.

    `root_path` is the prefix that a proxy serves the application under. Requests may come with it or without it.
    """

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.batches = anyio.CapacityLimiter(BATCHES_AT_ONCE)
        yield

    app = FastAPI(
        title="fusetune",
        version=version("fusetune"),
        description="Collects trials from nodes, and publishes the tables that jobs load.",
        openapi_url=f"{api.PREFIX}/openapi.json",
        docs_url=None,  # Swagger UI and ReDoc load their scripts from another host
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lifespan,
    )
    app.state.store, app.state.public, app.state.traffic = store, public, Traffic()
    app.include_router(api.router)
    app.include_router(metrics.router, include_in_schema=False)
    app.include_router(pages.router, include_in_schema=False)
    app.openapi = _with_batch_schemas(app.openapi)  # type: ignore[method-assign]
    errors.install(app)
    app.add_middleware(GZipMiddleware, compresslevel=1)  # each of these wraps those before it
    app.add_middleware(Guards)
    app.add_middleware(Counting, traffic=app.state.traffic)
    app.add_middleware(Head)
    app.add_middleware(prefix.Prefix, prefix=check_root_path(root_path))
    return app


def _with_batch_schemas(generate: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    @functools.cache
    def document() -> dict[str, Any]:
        generated = generate()
        generated["components"]["schemas"] |= api.batches.schemas()
        return generated

    return document
