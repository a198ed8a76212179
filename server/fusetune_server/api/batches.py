"""Taking results from nodes."""

import anyio.to_thread
from fastapi import APIRouter, Request
from pydantic.json_schema import models_json_schema

from fusetune.store import wire
from fusetune_server.access import Db, Submitter
from fusetune_server.api.common import Json

router = APIRouter(tags=["batches"])

_BODY = {"required": True, "content": {"application/json": {"schema": {"$ref": "#/components/schemas/BatchModel"}}}}


@router.post("/batches", openapi_extra={"requestBody": _BODY})
async def submit(request: Request, store: Db, _: Submitter) -> dict[str, int]:
    """Stores all of a batch or none of it, and counts what was new. Needs the role `submit`."""
    raw = await request.body()  # here and not as a parameter, which FastAPI would read before it checks the token
    limiter = request.app.state.batches
    added = await anyio.to_thread.run_sync(lambda: store.ingest(wire.load_batch(raw)), limiter=limiter)
    request.app.state.traffic.stored(added)
    return added._asdict()


def schemas() -> Json:
    """What the OpenAPI document needs to describe a batch."""
    return models_json_schema([(wire.BatchModel, "validation")], ref_template="#/components/schemas/{model}")[1][
        "$defs"
    ]
