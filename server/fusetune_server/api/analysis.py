"""Many studies at a glance: the figures behind the dashboard's plots."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query

from fusetune import select
from fusetune.store import Catalog, Filter, NotFound, Page, StudyRow
from fusetune_core.errors import InputError
from fusetune_server.access import Db, Reader
from fusetune_server.api.common import Axes, Json, Named, Paged, Where, axis_values

router = APIRouter(tags=["analysis"])


@router.get("/summary")
def summary(store: Db, _: Reader, where: Where, paging: Paged) -> Page[Json]:
    """What tuning bought, and what is stale or failing, for each kernel, device and environment."""
    catalog = store.catalog()
    return paging.of(catalog.remember(("api summary", where), lambda: select.summarize(catalog.find(where))))


@router.get("/facets")
def facets(store: Db, _: Reader, where: Where) -> Json:
    """What there is to filter by: kernels, devices and environments by id, and each axis with its measured values."""
    found = store.catalog().facets(where)
    described = {name: getattr(found, name).items() for name in ("devices", "environments", "axes")}
    as_json = {name: {key: each.to_json() for key, each in items} for name, items in described.items()}
    return {"kernels": found.kernels, **as_json, "values": found.values}


@router.get("/devices/{device}")
def device(device: str, store: Db, _: Reader) -> Json:
    """A device, by id, with the measured peaks that a roofline is drawn against."""
    found = store.catalog().facets().devices.get(device)
    if found is None:
        raise NotFound(f"there is no device {device!r:.80}")
    bytes_per_s, flops = store.peaks(found)
    return {**found.to_json(), "id": device, "peak_bytes_per_s": bytes_per_s, "peak_flops": flops}


@router.get("/pivot")
def pivot(
    store: Db,
    _: Reader,
    where: Where,
    paging: Paged,
    by: Annotated[list[str], Query(min_length=1, max_length=4, description="An axis; twice for a heat map.")],
) -> Page[Json]:
    """Geometric means over the quiet studies that share values on some axes, for one kernel on one device."""
    catalog = store.catalog()

    def cells() -> list[select.Cell]:
        return select.pivot(_of_one_device(catalog, where, one_kernel=True), by)

    return paging.of(catalog.remember(("api pivot", where, *by), cells))


@router.get("/layouts")
def layouts(store: Db, _: Reader, where: Where, paging: Paged) -> Page[Json]:
    """What each memory layout costs against the best one."""
    catalog = store.catalog()
    return paging.of(catalog.remember(("api layouts", where), lambda: select.layout_costs(catalog.find(where))))


@router.get("/compare")
def compare(
    store: Db,
    _: Reader,
    paging: Paged,
    axis: Axes,
    kernel: Annotated[str, Query(max_length=200)] = "",
    device_a: Named = "",
    device_b: Named = "",
    environment_a: Named = "",
    environment_b: Named = "",
) -> Page[Json]:
    """Two devices or environments, problem by problem. `speedup` is above 1 where b is faster."""
    catalog, axes = store.catalog(), axis_values(axis)
    a, b = Filter(kernel, device_a, environment_a, axes), Filter(kernel, device_b, environment_b, axes)

    def pairs() -> list[select.Pair]:
        return select.compare(_of_one_device(catalog, a), _of_one_device(catalog, b))

    return paging.of(catalog.remember(("api compare", a, b), pairs))


def _of_one_device(catalog: Catalog, where: Filter, *, one_kernel: bool = False) -> Sequence[StudyRow]:
    """Timings of different devices or environments are never pooled. Unless told, the current environment is meant."""
    rows = catalog.find(where if where.environment or where.state else replace(where, state="current"))
    scopes = {(row.study.problem.kernel, row.device_id, row.environment_id) for row in rows if row.decision}
    kernels, devices = ({scope[i] for scope in scopes} for i in (0, 1))
    if one_kernel and len(kernels) > 1:
        raise InputError(f"several kernels match; give one of: {', '.join(sorted(kernels)):.500}")
    if len(devices) > 1:
        raise InputError(f"several devices match; give one of: {', '.join(sorted(devices)):.500}")
    if len(scopes) > len(kernels):
        raise InputError(f"several environments match; give one of: {', '.join(sorted({s[2] for s in scopes})):.500}")
    return rows
