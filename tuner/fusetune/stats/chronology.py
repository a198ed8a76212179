"""Puts a study's rounds in the order in which they happened, although any node's clock may be wrong."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusetune_core.records import FOLLOWS, MISDATED, Round
from fusetune_core.types import Scalar

SKEW_SECONDS = 60.0  # clocks that differ by less than this are taken to agree
_MOST_FOLLOWED = 50


class Stamp(NamedTuple):
    """All that places a round in time."""

    id: str
    created: float
    follows: Sequence[str] = ()
    misdated: bool = False


def followed(notes: Mapping[str, Scalar]) -> list[str]:
    return str(notes.get(FOLLOWS, "")).split()


def discounted(date: float) -> float:
    """A date that cannot be believed goes before all that can, and keeps its place among its kind."""
    return date / 1e12


def span(seconds: float) -> str:
    """A difference between clocks, in words."""
    units = (365 * 86400, "years"), (86400, "days"), (3600, "hours"), (60, "minutes")
    length, name = next((unit for unit in units if abs(seconds) >= 2 * unit[0]), (1, "seconds"))
    return f"{abs(seconds) / length:,.0f} {name}"


def order(stamps: Iterable[Stamp]) -> list[str]:
    """Ids, oldest first. Rounds go by their dates, but each comes after those that its node already had."""
    waiting = {stamp.id: stamp for stamp in sorted(stamps, key=lambda stamp: (stamp.created, stamp.id))}
    places: dict[str, tuple[float, int]] = {}
    for first in list(waiting):
        path = [waiting.pop(first)] if first in waiting else []
        while path:  # depth first, and each round is entered once, so a cycle does no harm
            stamp = path[-1]
            if earlier := next((id_ for id_ in stamp.follows if id_ in waiting), None):
                path.append(waiting.pop(earlier))
                continue
            own = discounted(stamp.created) if stamp.misdated else stamp.created
            after = [(places[id_][0], places[id_][1] + 1) for id_ in stamp.follows if id_ in places]
            places[path.pop().id] = max([(own, 0), *after])
    return sorted(places, key=lambda id_: (places[id_], id_))


def oldest_first(rounds: Iterable[Round]) -> list[Round]:
    by_id = {round_.id: round_ for round_ in rounds}
    notes = {id_: {key: note for t in each.trials for key, note in t.notes.items()} for id_, each in by_id.items()}
    stamps = (Stamp(id_, by_id[id_].created, followed(each), MISDATED in each) for id_, each in notes.items())
    return [by_id[id_] for id_ in order(stamps)]


def following(round_: Round, earlier: Sequence[Round]) -> Round:
    """`round_`, marked as later than `earlier`, which are oldest first.

    It names the last of them, and any that its date alone would put after it.
    """
    named = [each.id for each in earlier if each is earlier[-1] or each.created > round_.created - SKEW_SECONDS]
    if not (named and round_.trials):
        return round_
    first, *others = round_.trials
    first = replace(first, notes={**first.notes, FOLLOWS: " ".join(named[-_MOST_FOLLOWED:])})
    return replace(round_, trials=(first, *others))
