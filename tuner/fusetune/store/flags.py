"""What a list of studies must say beside their figures, found without reading their trials."""

from collections import Counter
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

    def counts(self, rows: Iterable[StudyRow]) -> list[tuple[str, int, str]]:
        """Each flag that some of `rows` have, with how many and its meaning."""
        studies, rounds = self
        suspects = (row for row in rows if row.id in studies or row.round_id in rounds or row.noise)
        found = Counter(flag for row in suspects for flag in self.of(row))
        return [(flag, found[flag], meaning) for flag, meaning in MEANINGS.items() if found[flag]]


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
