"""The JSON API. Each route checks its caller, calls `store` or `select`, and gives the answer as JSON."""

from fastapi import APIRouter

from fusetune_server.api import analysis, batches, benchmarks, recordings, releases, results, rules, runs, session
from fusetune_server.api.common import Failure

PREFIX = "/api/v1"

router = APIRouter(
    prefix=PREFIX,
    responses={
        "4XX": {"model": Failure, "description": "Refused; nothing was changed."},
        503: {"model": Failure, "description": "The database is not available; try again."},
    },
)
for _module in (session, batches, runs, results, analysis, benchmarks, recordings, rules, releases):
    router.include_router(_module.router)
