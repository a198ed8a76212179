"""The dashboard's addresses. Pages only read: their forms write through the JSON API."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from fusetune_dashboards import assets
from fusetune_dashboards.render import render
from fusetune_server.access import Db, Reader
from fusetune_server.pages import benchmarks, compare, explore, overview, releases, runs, study, uncovered, winners
from fusetune_server.pages.query import Context, Query

MAX_PARAMETERS = 64
MAX_VALUE = 1000  # characters

router = APIRouter(default_response_class=HTMLResponse)


def _root(request: Request) -> str:
    """The prefix under which the server is mounted, as it is written in a link."""
    return quote(request.scope.get("root_path", ""))


class _Visit:
    """One signed-in request for a page."""

    def __init__(self, request: Request, store: Db, caller: Reader) -> None:
        values = {name: value for name, value in request.query_params.items() if value}
        if len(values) > MAX_PARAMETERS or any(max(map(len, pair)) > MAX_VALUE for pair in values.items()):
            raise HTTPException(400, f"a page takes up to {MAX_PARAMETERS} parameters of {MAX_VALUE:,} characters")
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")) or "/"
        self.query, self._store, self._caller = Query(path, values, root=_root(request)), store, caller

    def show(self, template: str, gather: Callable[[], Context]) -> str:
        """The marker is read first, so that whatever arrives while the page is built makes it refresh."""
        latest = self._store.releases.latest()
        shared = {
            "marker": f"{self._store.revision()}/{latest.number if latest else 0}",
            "visitor": self._caller,
            "may_publish": self._caller.may("publish"),
            "carried": f"?{urlencode(self.query.scope)}" * bool(self.query.scope),
        }
        return render(template, shared | gather(), self.query.root)


Visit = Annotated[_Visit, Depends()]


@router.get("/")
def overview_page(store: Db, visit: Visit) -> str:
    return visit.show("overview", lambda: overview.gather(store, visit.query))


@router.get("/winners")
def winners_page(store: Db, visit: Visit) -> str:
    return visit.show("winners", lambda: winners.gather(store, visit.query))


@router.get("/explore")
def explore_page(store: Db, visit: Visit) -> str:
    return visit.show("explore", lambda: explore.gather(store, visit.query))


@router.get("/studies/{study_id}")
def study_page(study_id: str, store: Db, visit: Visit) -> str:
    return visit.show("study", lambda: {"study": study.gather(store, store.catalog().get(study_id), visit.query)})


@router.get("/compare")
def compare_page(store: Db, visit: Visit) -> str:
    return visit.show("compare", lambda: compare.gather(store, visit.query))


@router.get("/benchmarks")
def benchmarks_page(store: Db, visit: Visit) -> str:
    if visit.query["series"]:
        return visit.show("benchmark", lambda: benchmarks.gather(store, visit.query))
    return visit.show("benchmarks", lambda: benchmarks.gather_list(store, visit.query))


@router.get("/runs")
def runs_page(store: Db, visit: Visit) -> str:
    return visit.show("runs", lambda: runs.gather(store, visit.query))


@router.get("/uncovered")
def uncovered_page(store: Db, visit: Visit) -> str:
    return visit.show("uncovered", lambda: uncovered.gather(store, visit.query))


@router.get("/releases")
def releases_page(store: Db, visit: Visit) -> str:
    return visit.show("releases", lambda: releases.gather(store, visit.query))


@router.get("/releases/{reference}")
def release_page(reference: str, request: Request, store: Db, visit: Visit) -> str:
    origin = {"origin": f"{request.url.scheme}://{request.url.netloc}"}
    return visit.show("release", lambda: releases.gather_one(store, reference, visit.query) | origin)


@router.get("/login")
def login_page(request: Request) -> str:
    """Leads only to a path on this server. Browsers read `//` and `/\\` as another host, and drop tabs and newlines."""
    root, wanted = _root(request), request.query_params.get("next", "")
    path = wanted.removeprefix(root) if wanted.startswith(f"{root}/") else wanted
    destination = root + (path if re.fullmatch(r"/(?![/\\])[ -~]*", path) else "/")
    return render("login", {"visitor": None, "destination": destination}, root)


@router.get("/static/{name}")
def static_file(name: str, v: str = "") -> Response:
    if name not in assets.NAMES:
        raise HTTPException(404, "there is no such file")
    asset = assets.asset(name)
    keep = "public, max-age=31536000, immutable" if v == asset.version else "no-cache"
    return Response(asset.content, media_type=asset.media_type, headers={"Cache-Control": keep})


def error_page(request: Request, status: int, message: str) -> Response:
    """Reads nothing from the store, which may be what failed."""
    title = HTTPStatus(status).phrase
    text = "There is nothing at this address." if message == title == "Not Found" else message
    context = {"visitor": getattr(request.state, "caller", None), "status": status, "title": title, "message": text}
    return HTMLResponse(render("error", context, _root(request)), status)
