"""Pins and bans."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import Field

from fusetune.select.overruling import displaced, why_idle
from fusetune.store import Catalog, Page, Rule
from fusetune.store.wire import ConfigModel
from fusetune_server.access import Db, Publisher, Reader
from fusetune_server.api.common import Body, Json, Paged

router = APIRouter(tags=["rules"])


class Pin(Body):
    study: str = Field(max_length=200, description="A study's id.")
    config: ConfigModel
    reason: str = Field(min_length=1)


class Ban(Pin):
    scope: Literal["problem", "device", "everywhere"] = Field(
        "problem", description="The study's problem on its device, its kernel on its device, or its kernel."
    )


@router.get("/rules")
def rules(
    store: Db, _: Reader, paging: Paged, lifted: Annotated[bool, Query(description="Lifted ones too.")] = False
) -> Page[Json]:
    """Pins and bans, newest first, with who made them, when and why. `idle` says why a pin decides nothing."""
    catalog = store.catalog()
    return paging.of(store.rules.all(lifted=lifted), lambda rule: {**rule.to_json(), "idle": why_idle(catalog, rule)})


@router.post("/pins", status_code=201)
def pin(body: Pin, store: Db, caller: Publisher) -> Json:
    """Makes a config that has an ok trial win a study. `warnings` name a replaced pin. Needs the role `publish`."""
    catalog = store.catalog()
    study = catalog.get(body.study).study
    return _added(store.rules.pin(study, body.config.build(), who=caller.name, reason=body.reason), catalog)


@router.post("/bans", status_code=201)
def ban(body: Ban, store: Db, caller: Publisher) -> Json:
    """Keeps a config out of decisions and lookup. `warnings` name the pins it overrules. Needs the role `publish`."""
    catalog = store.catalog()
    study = catalog.get(body.study).study
    rule = store.rules.ban(
        study.problem.kernel,
        body.config.build(),
        problem=study.problem if body.scope == "problem" else None,
        device=None if body.scope == "everywhere" else study.device,
        who=caller.name,
        reason=body.reason,
    )
    return _added(rule, catalog)


@router.delete("/rules/{rule}")
def lift(rule: int, store: Db, caller: Publisher) -> Json:
    """Undoes a pin or a ban, and keeps the record of both. Needs the role `publish`."""
    return store.rules.lift(rule, who=caller.name).to_json()


def _added(rule: Rule, before: Catalog) -> Json:
    return {**rule.to_json(), "warnings": displaced(before.rules, rule.kind, rule.ban)}
