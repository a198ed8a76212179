"""Warm-starts a search from stored results: other shapes, other devices and stale results."""

from dataclasses import replace
from functools import cached_property

from fusetune.search import Prior
from fusetune.select import decide
from fusetune.store import Store, study_id
from fusetune_core.lookup import distance
from fusetune_core.records import Study
from fusetune_core.types import Config

_OTHER_OPTION = 2.0  # a different dtype, pass or layout counts as this many doublings of a size
_OTHER_DEVICE = 1.0


class WarmStart:
    """The studies nearest to one, read when they are first needed."""

    def __init__(self, store: Store, study: Study) -> None:
        self._store, self._study = store, study

    @cached_property
    def _near(self) -> list[tuple[Study, dict[Config, float | None]]]:
        """The most thoroughly searched come first. Noisy times are left out."""
        ours = self._study
        found = self._store.history(ours.problem.kernel, near=ours.problem)
        quiet = self._store.times([study_id(study) for study, _ in found], quiet_only=True)
        others = [
            (study, quiet[study_id(study)])
            for study, _ in found
            if study.device.kind == ours.device.kind
            and (study.problem, study.device, study.environment) != (ours.problem, ours.device, ours.environment)
        ]
        return sorted(others, key=lambda each: -len(each[1]))

    @cached_property
    def stale(self) -> list[tuple[Study, dict[Config, float | None]]]:
        """The same problem on the same device, in other environments."""
        ours = self._study
        return [each for each in self._near if (each[0].problem, each[0].device) == (ours.problem, ours.device)]

    @cached_property
    def stale_winners(self) -> list[Config]:
        decisions = (decide(self._store, study) for study, _ in self.stale)
        return list(dict.fromkeys(decision.winner for decision in decisions if decision))[:2]

    def priors(self) -> list[Prior]:
        return [Prior(times, self._apart(study)) for study, times in self._near if times]

    def _apart(self, other: Study) -> float:
        a, b = self._study.problem, other.problem
        unlike = (a.pass_ != b.pass_) + (a.dtype != b.dtype) + len(set(a.options) - set(b.options))
        elsewhere = other.device != self._study.device
        return distance(a, replace(a, sizes=b.sizes)) + _OTHER_OPTION * unlike + _OTHER_DEVICE * elsewhere
