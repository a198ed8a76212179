"""Runs, studies, trials, rounds, rules and releases, in SQLite or Postgres. `wire` holds their JSON form."""

from fusetune.store.catalog import Catalog, Facets
from fusetune.store.errors import Conflict, NotFound, StoreError
from fusetune.store.filters import STATES, Filter
from fusetune.store.store import Store, open_store
from fusetune.store.types import (
    MAX_PAGE,
    Added,
    Batch,
    Build,
    Findings,
    Page,
    Progress,
    Release,
    Retraction,
    Rule,
    RunRow,
    StudyRow,
    Token,
    TrialRow,
    short_id,
    study_id,
)
from fusetune_core.moved import renamed

__getattr__ = renamed(__name__)

__all__ = [
    "MAX_PAGE",
    "STATES",
    "Added",
    "Batch",
    "Build",
    "Catalog",
    "Conflict",
    "Facets",
    "Filter",
    "Findings",
    "NotFound",
    "Page",
    "Progress",
    "Release",
    "Retraction",
    "Rule",
    "RunRow",
    "Store",
    "StoreError",
    "StudyRow",
    "Token",
    "TrialRow",
    "open_store",
    "short_id",
    "study_id",
]
