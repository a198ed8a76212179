"""What a job runs when the table gives it no config: the first implementation's default that is not banned."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from fusetune_core.lookup import Bans
from fusetune_core.records import Study
from fusetune_core.table import Ban
from fusetune_core.types import Config


class Fallback(NamedTuple):
    """A study records one default. So `config` is None for that of another implementation with several configs."""

    implementation: str
    config: Config | None
    caveat: str = ""  # how the bans bear on it; empty for the study's default, if that is not banned

    def __str__(self) -> str:
        if not self.caveat:
            return f"the default: {self.config}"
        return f"{self.config or f'the default config of {self.implementation}'} ({self.caveat})"

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "config": self.config.to_json() if self.config else None}


def fallback(study: Study, bans: Collection[Ban]) -> Fallback:
    """Follows a job's dispatch, which takes the implementations in order and tries banned defaults last."""
    binding, default = Bans(bans, [study.device]), study.default
    banned = {ban.config for ban in bans if binding.cover(study.problem, ban.config)}
    if default not in banned:
        return Fallback(default.implementation, default)
    for name, space in study.spaces.items():
        size, own = math.prod(map(len, space.values())), sum(config.implementation == name for config in banned)
        if name != default.implementation and own < size:
            only = Config.of(name, {key: values[0] for key, values in space.items()}) if size == 1 else None
            return Fallback(name, only, f"the usual default is banned{', and this one may be' * bool(own)}")
    return Fallback(default.implementation, default, "all defaults are banned, so the first runs anyway")
