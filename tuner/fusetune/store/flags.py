"""What a list of studies must say beside their figures, found without reading their trials."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import select

from fusetune.store import queries
from fusetune.store.database import is_current
from fusetune.store.schema import implausible, misdated, trials
from fusetune.store.store import Store
from fusetune.store.types import StudyRow
from fusetune_core.records import IMPLAUSIBLE, MISDATED, PRUNED

MEANINGS = {
    IMPLAUSIBLE: "a trial's time is far beyond what the device's measured peaks allow, so that trial cannot win",
    MISDATED: "the deciding round was dated in the future when it arrived, so any other round takes its place",
    PRUNED: "the deciding round's samples were pruned, so only medians are left",
}


class Flagged(NamedTuple):
    implausible_studies: frozenset[str] = frozenset()
    misdated_rounds: frozenset[str] = frozenset()

    def of(self, row: StudyRow) -> dict[str, str]:
        """The study's flags, each with its meaning."""
        held = row.id in self.implausible_studies, row.round_id in self.misdated_rounds, PRUNED in row.noise
        return {flag: meaning for (flag, meaning), holds in zip(MEANINGS.items(), held, strict=True) if holds}

    def among(self, rows: Iterable[StudyRow]) -> dict[str, list[StudyRow]]:
        """Each flag that some of `rows` have, with those rows."""
        studies, rounds = self
        found: dict[str, list[StudyRow]] = {flag: [] for flag in MEANINGS}
        for row in rows:
            if row.id in studies or row.round_id in rounds or row.noise:
                for flag in self.of(row):
                    found[flag].append(row)
        return {flag: own for flag, own in found.items() if own}


def flagged(store: Store) -> Flagged:
    catalog = store.catalog()
    return catalog.remember(("flagged", catalog.revision), lambda: _read(store))


def _read(store: Store) -> Flagged:
    with store._database.read() as connection:
        if not is_current(connection):
            return Flagged()
        kept = select(trials.c.seq).where(
            trials.c.id == implausible.c.trial_id, queries.live(connection, trials.c.run_id)
        )
        studies = connection.scalars(select(implausible.c.study_id).where(kept.exists()))
        return Flagged(frozenset(studies), frozenset(connection.scalars(select(misdated.c.id))))
