"""Recordings of jobs, and what the live release does not cover of them."""

import contextlib
from typing import Annotated

import anyio.to_thread
from fastapi import APIRouter, BackgroundTasks, Depends, Query, Request, Response

from fusetune.select.uncovered import MISSES, Uncovered, recording_lines, uncovered
from fusetune.store import Page, Store, StoreError
from fusetune.store.pushed import load_pushed
from fusetune_server.access import Db, Publisher, Reader, Submitter
from fusetune_server.api.common import Json, Named, Paged, download

router = APIRouter(tags=["recordings"])

_PUSHED = {"type": "object", "description": "What `tune push` makes of a recording."}
_BODY = {"required": True, "content": {"application/json": {"schema": _PUSHED}}}
_JSON_LINES = "application/x-ndjson"
_LINES: dict[int | str, Json] = {200: {"content": {_JSON_LINES: {}}}}


@router.post("/recordings", openapi_extra={"requestBody": _BODY})
async def push(request: Request, store: Db, caller: Submitter, afterwards: BackgroundTasks) -> Json:
    """Stores a recording, and counts the calls that were new. Needs the role `submit`."""
    raw = await request.body()  # here and not as a parameter, which FastAPI would read before it checks the token
    receipt = await anyio.to_thread.run_sync(
        lambda: store.recordings.add(load_pushed(raw), who=caller.name), limiter=request.app.state.batches
    )
    afterwards.add_task(_compare_ahead, store)
    return receipt._asdict()


def _compare_ahead(store: Store) -> None:
    """So that the next reader does not wait for it."""
    with contextlib.suppress(StoreError):
        uncovered(store)


@router.get("/recordings")
def recordings(store: Db, _: Reader, paging: Paged) -> Page[Json]:
    """Who pushed what, newest first."""
    return paging.of(store.recordings.demand().recordings)


@router.delete("/recordings/{recording}")
def remove(recording: str, store: Db, _: Publisher) -> Json:
    """Forgets a recording and its calls. Needs the role `publish`."""
    return store.recordings.remove(recording).to_json()


def _chosen(
    store: Db,
    _: Reader,
    kernel: Annotated[str, Query(max_length=200)] = "",
    device: Named = "",
    source: Annotated[str, Query(json_schema_extra={"enum": ["", *MISSES]}, description="Empty takes both.")] = "",
) -> Uncovered:
    return uncovered(store, kernel=kernel, device=device, source=source)


Chosen = Annotated[Uncovered, Depends(_chosen)]


@router.get("/uncovered")
def gaps(found: Chosen, paging: Paged) -> Json:
    """The recorded calls that have no entry in the latest release, by estimated cost. Nothing here is a timing."""
    totals = {source: total._asdict() for source, total in found.totals.items()}
    return {"release": found.release and found.release.number, "totals": totals, **vars(paging.of(found.gaps))}


@router.get("/uncovered.jsonl", response_class=Response, responses=_LINES)
def gaps_as_recording(store: Db, found: Chosen) -> Response:
    """The same list as a recording, which `tune run` takes as its spec."""
    return download("uncovered.jsonl", recording_lines(store, found.gaps), _JSON_LINES)
