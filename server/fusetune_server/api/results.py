"""What was measured: studies and their trials."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from fusetune import select
from fusetune.store import Page
from fusetune_core.records import STATUSES
from fusetune_server.access import Db, Reader
from fusetune_server.api.common import CSV, Json, Paged, Where, csv_download

router = APIRouter(tags=["results"])


class Revision(BaseModel):
    revision: int
    release: int | None


@router.get("/revision")
def revision(store: Db, _: Reader) -> Revision:
    """Cheap to poll: `revision` rises when results, progress or rules change, and `release` is the latest's number."""
    latest = store.releases.latest()
    return Revision(revision=store.revision(), release=latest.number if latest else None)


@router.get("/studies")
def studies(
    store: Db,
    _: Reader,
    where: Where,
    paging: Paged,
    sort: Annotated[str, Query(json_schema_extra={"enum": ["problem", *select.METRICS]})] = "problem",
    descending: bool = False,
) -> Page[Json]:
    """Each problem on each device in each environment, with its winner."""
    catalog, key = store.catalog(), ("api studies", where, sort, descending)
    return paging.of(catalog.remember(key, lambda: select.sort_rows(catalog.find(where), sort, descending=descending)))


@router.get("/studies/{study}")
def explain(study: str, store: Db, _: Reader) -> Json:
    """Why this winner: the candidates with their intervals, failures, rules, and what a job would get."""
    return select.explain(store, store.catalog().get(study)).to_json()


@router.get("/studies/{study}/trials")
def trials(
    study: str,
    store: Db,
    _: Reader,
    paging: Paged,
    status: Annotated[str, Query(json_schema_extra={"enum": ["", *STATUSES]})] = "",
) -> Page[Json]:
    """A study's trials with their raw samples, in seconds, oldest first."""
    row = store.catalog().get(study)
    return paging.of(store.trial_page(row.id, status=status, offset=paging.offset, limit=paging.limit))


@router.get("/studies/{study}/rounds")
def rounds(study: str, store: Db, _: Reader, paging: Paged) -> Page[Json]:
    """A study's interleaved rounds, oldest first. The last quiet one decides, or the last of all if none is quiet."""
    found = store.rounds(store.catalog().get(study).id)
    return paging.of(found, lambda each: {**each.to_json(), "noisy": bool(each.noise), "noise": each.noise})


@router.get("/studies/{study}/trials.csv", response_class=Response, responses=CSV)
def study_trials_csv(study: str, store: Db, _: Reader) -> Response:
    """A study's trials."""
    row = store.catalog().get(study)
    return csv_download(f"trials-{row.id}.csv", select.trials_csv(store, [row]))


@router.get("/studies/{study}/replay.csv", response_class=Response, responses=CSV)
def replay_csv(study: str, store: Db, _: Reader) -> Response:
    """A study's configs in the form that `tune replay` reads."""
    row = store.catalog().get(study)
    return csv_download(f"replay-{row.id}.csv", select.replay_csv(store, row))


@router.get("/trials.csv", response_class=Response, responses=CSV)
def trials_csv(store: Db, _: Reader, where: Where) -> Response:
    """Every trial of the studies that match, streamed."""
    return csv_download("trials.csv", select.trials_csv(store, store.catalog().find(where)))
