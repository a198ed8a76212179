"""Runs, and retracting them."""

from fastapi import APIRouter
from pydantic import Field

from fusetune.store import Page
from fusetune_server.access import Db, Publisher, Reader
from fusetune_server.api.common import Body, Json, Named, Paged

router = APIRouter(tags=["runs"])


class Reason(Body):
    reason: str = Field(min_length=1)


@router.get("/runs")
def runs(store: Db, _: Reader, paging: Paged, device: Named = "", running: bool = False) -> Page[Json]:
    """Runs with their progress and state, newest first. Retracted ones are listed too."""
    return paging.of(store.runs(device=device, running=running, offset=paging.offset, limit=paging.limit))


@router.get("/runs/{run}")
def run(run: str, store: Db, _: Reader) -> Json:
    """One run."""
    return store.run(run).to_json()


@router.post("/runs/{run}/retraction")
def retract(run: str, body: Reason, store: Db, caller: Publisher) -> Json:
    """Decides every affected problem again as if the run had never happened. Needs the role `publish`."""
    return store.retractions.retract(run, who=caller.name, reason=body.reason).to_json()


@router.delete("/runs/{run}/retraction")
def undo(run: str, store: Db, caller: Publisher) -> Json:
    """Undoes a retraction, and keeps the record of both. Needs the role `publish`."""
    return store.retractions.undo(run, who=caller.name).to_json()
