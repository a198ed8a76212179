"""Decides from the compiler's reports which configs should wait until all the others have been tried."""

import math

from fusetune_core.types import Config

SMALL_SPILL = 512  # bytes a thread: half of its registers. The fastest config often spills a little


class Deferral:
    """A spill is heavy only beside the implementation's other configs, since some kernels spill whatever the config."""

    def __init__(self) -> None:
        self._least: dict[str, float] = {}
        self._waiting: dict[Config, float] = {}

    def unpromising(self, config: Config, spill_bytes: float) -> bool:
        """Takes note of a report. A config that cannot launch counts as an infinite spill."""
        least = min(self._least.get(config.implementation, math.inf), spill_bytes)
        self._least[config.implementation] = least
        return spill_bytes == math.inf or spill_bytes > SMALL_SPILL + 2 * least

    def add(self, config: Config, spill_bytes: float) -> None:
        self._waiting[config] = spill_bytes

    def discard(self, config: Config) -> None:
        self._waiting.pop(config, None)

    def pop(self) -> Config | None:
        """The waiting config that spills least."""
        config = min(self._waiting, key=self._waiting.__getitem__, default=None)
        if config is not None:
            del self._waiting[config]
        return config
