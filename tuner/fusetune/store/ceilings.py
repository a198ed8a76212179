"""Finds the times that a device cannot have reached, going by the peaks that its runs measured.

The flags follow from the stored runs and trials alone, so the order in which those arrived does not matter.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, insert, select

from fusetune.store import codec, queries
from fusetune.store.database import chunks, rows_in
from fusetune.store.schema import ceilings, implausible, runs, studies, trials

# Caches, sparse masks and a peak that was measured on a busy machine all let a true time beat the peak.
BEYOND = 50
# A kernel that states no FLOPs gives the size of its tensors as its bytes, and may touch only a part of them.
BEYOND_TENSOR_SIZES = 10_000
# A busy machine can measure a peak thousands of times too low, so a core or an SM is credited with at least this.
_LEAST_BYTES, _LEAST_FLOPS = 2e9, 2e10
_MOST_BYTES, _MOST_FLOPS = 1e14, 1e18  # far above any device: such a peak comes from a broken timer


class Ceiling(NamedTuple):
    bytes_per_s: float | None = None
    flops_per_s: float | None = None

    def least_seconds(self, moved: int, flops: int) -> float:
        memory = moved / self.bytes_per_s / (BEYOND if flops else BEYOND_TENSOR_SIZES) if self.bytes_per_s else 0.0
        return max(memory, flops / self.flops_per_s / BEYOND if self.flops_per_s else 0.0)


def flag_trials(connection: Connection, new: Collection[Mapping[str, Any]], by_id: Mapping[str, Any]) -> None:
    """Flags rows of `trials` that were just stored. `by_id` has the rows of their studies."""
    if new:
        limits = _stored(connection, {study["device"] for study in by_id.values()})
        least = {id_: limits[s["device"]].least_seconds(s["bytes"], s["flops"]) for id_, s in by_id.items()}
        _flag(connection, new, least)


def revise(connection: Connection, devices: Collection[str]) -> set[str]:
    """Takes these devices' ceilings from their runs again. Returns the studies whose flags may have changed."""
    changed: set[str] = set()
    before = _stored(connection, devices)
    for device in devices:
        if (ceiling := _measured(connection, device)) != before[device]:
            connection.execute(delete(ceilings).where(ceilings.c.device == device))
            connection.execute(insert(ceilings).values(device=device, **ceiling._asdict()))
            changed |= _flag_again(connection, device, ceiling)
    return changed


def _stored(connection: Connection, devices: Collection[str]) -> dict[str, Ceiling]:
    found = rows_in(connection, select(ceilings), ceilings.c.device, devices)
    return defaultdict(Ceiling, {device: Ceiling(*peaks) for device, *peaks in found})


def _measured(connection: Connection, device: str) -> Ceiling:
    query = select(runs.c.peak_bytes_per_s, runs.c.peak_flops).where(runs.c.device == device)
    found = connection.execute(query.where(queries.live(connection, runs.c.id))).all()
    products = (peak for _, flops in found for peak in json.loads(flops).values())
    units = max(codec.device_of(device).units, 1)
    return Ceiling(
        _best((copy for copy, _ in found), _LEAST_BYTES * units, _MOST_BYTES),
        _best(products, _LEAST_FLOPS * units, _MOST_FLOPS),
    )


def _best(peaks: Iterable[float | None], least: float, most: float) -> float | None:
    """Rounded up to a power of two, so that it seldom changes."""
    usable = [peak for peak in peaks if peak and peak <= most]
    return 2.0 ** math.ceil(math.log2(max(least, *usable))) if usable else None


def _flag_again(connection: Connection, device: str, ceiling: Ceiling) -> set[str]:
    own = connection.execute(select(studies.c.id, studies.c.bytes, studies.c.flops).where(studies.c.device == device))
    least = {id_: ceiling.least_seconds(moved, flops) for id_, moved, flops in own}
    changed = {row.study_id for row in queries.implausible_in(connection, least)}
    for chunk in chunks(sorted(changed)):
        connection.execute(delete(implausible).where(implausible.c.study_id.in_(chunk)))
    c = trials.c
    for chunk in chunks(sorted(least, key=least.__getitem__)):
        suspect = c.study_id.in_(chunk), c.median < least[chunk[-1]]
        found = connection.execute(select(c.id, c.study_id, c.round_id, c.median).where(*suspect))
        changed |= _flag(connection, found.mappings().all(), least)
    return changed


def _flag(connection: Connection, rows: Iterable[Any], least: Mapping[str, float]) -> set[str]:
    found = [
        {"trial_id": row["id"], "study_id": row["study_id"], "round_id": row["round_id"], "cause": _cause(row)}
        for row in rows
        if row["median"] and row["median"] < least[row["study_id"]]
    ]
    if found:
        connection.execute(insert(implausible), found)
    return {row["study_id"] for row in found}


def _cause(row: Any) -> str:
    return f"a time of {row['median'] * 1e6:.3g} µs is far beyond what the device's measured peaks allow"
