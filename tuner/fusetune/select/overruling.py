"""How pins and bans bear on each other: what a new rule would displace, and why a pin decides nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fusetune_core.table import Ban

if TYPE_CHECKING:
    from fusetune.store import Catalog, Rule, StudyRow

MAX_NAMED = 5  # pins, in the warnings of one ban


def displaced(rules: Iterable[Rule], kind: str, scope: Ban) -> list[str]:
    """Warnings of the pins among `rules` that a pin with this scope lifts, or that such a ban overrules."""
    pins = [rule for rule in rules if rule.kind == "pin" and _reaches(scope, rule)]
    if kind == "pin":
        return [f"This replaces {_named(pin)}." for pin in pins]
    pins = [pin for pin in pins if pin.config == scope.config]
    warnings = [f"This overrules {_named(pin)}." for pin in pins[:MAX_NAMED]]
    return warnings + [f"It overrules {len(pins) - MAX_NAMED:,} more."] * (len(pins) > MAX_NAMED)


def why_idle(catalog: Catalog, rule: Rule, rows: Sequence[StudyRow] = ()) -> str:
    """Why a pin that was never lifted decides none of `rows`, by default its problem's current studies. Else empty."""
    if rule.kind != "pin" or rule.lifted or rule.problem is None:
        return ""
    for ban in catalog.rules:
        if ban.kind == "ban" and ban.config == rule.config and _reaches(ban.ban, rule):
            return f"overruled by ban {ban.id}"
    rows = rows or [
        row for row in catalog.of_problem(rule.problem) if row.study.device == rule.device and not row.stale
    ]
    if any(row.decision and row.decision.pinned for row in rows):
        return ""
    return "not in effect: its config has no usable trial in this environment"


def _reaches(scope: Ban, pin: Rule) -> bool:
    return scope.kernel == pin.kernel and scope.problem in (None, pin.problem) and scope.device in (None, pin.device)


def _named(pin: Rule) -> str:
    return f"pin {pin.id} of {pin.config}, by {pin.who} ({pin.reason})"
