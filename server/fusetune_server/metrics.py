"""`GET /metrics`, for Prometheus: this process's counters, and what the database holds now."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from fastapi import APIRouter, Request, Response
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from fusetune.store import STATES, Catalog, Filter, Store
from fusetune_core.records import STATUSES
from fusetune_server.access import Db, Reader

PATH = "/metrics"

router = APIRouter()


@router.get(PATH)
def metrics(request: Request, store: Db, _: Reader) -> Response:
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    families = [*_stored(store), *request.app.state.traffic.registry.collect()]
    return Response(encode(_Scrape(families)), media_type=media_type)


class _Scrape(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _stored(store: Store) -> Iterator[Metric]:
    """Reads the studies' summaries and never the trials, and counts them again only after a change."""
    catalog, release = store.catalog(), store.releases.latest()
    studies, trials = catalog.remember("metrics", lambda: _counts(catalog), keep=True)
    yield GaugeMetricFamily("fusetune_studies", "Studies in the database.", value=len(catalog.rows))
    yield _by("state", "fusetune_studies_by_state", "Studies in each state. One study may be in several.", studies)
    yield _by("status", "fusetune_trials", "Trials in the database.", trials)
    yield _by("state", "fusetune_runs", "Runs in the database.", store.run_states())
    number = release.number if release else 0
    yield GaugeMetricFamily("fusetune_release_number", "The live release, or 0 if there is none.", value=number)
    if release:
        age = max(0.0, time.time() - release.created)
        yield GaugeMetricFamily("fusetune_release_age_seconds", "Time since the live release was published.", value=age)


def _counts(catalog: Catalog) -> tuple[Mapping[str, int], Mapping[str, int]]:
    trials = Counter(dict.fromkeys(STATUSES, 0))
    for row in catalog.rows:
        trials.update(row.statuses)
    return {state: len(Filter(state=state).apply(catalog.rows)) for state in STATES}, trials


def _by(label: str, name: str, meaning: str, counts: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
