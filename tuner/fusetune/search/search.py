"""The ask-and-tell loop that a sweep and a replay both drive."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from threadpoolctl import ThreadpoolController

from fusetune.search import samplers
from fusetune.search.deferral import Deferral
from fusetune.search.gp import GPSampler
from fusetune.search.priors import Prior
from fusetune_core.errors import unknown
from fusetune_core.space import Space
from fusetune_core.types import STRATEGIES, Config

# The matrices are small, and BLAS threads that spin on after a product would disturb a CPU kernel being timed.
_one_thread = functools.partial(ThreadpoolController().limit, limits=1, user_api="blas")


class Search:
    """Proposes each config of `spaces` (implementation name to space) at most once, those in `first` before any other.

    A proposal depends only on the arguments and on what was asked, told, reported and excluded. So a search that is
    told the trials of an interrupted one, in their order, goes on as that one would have. Only "model" reads `priors`
    and the compiler's reports.
    """

    def __init__(
        self,
        spaces: Mapping[str, Space],
        *,
        strategy: str = "model",
        seed: int = 0,
        first: Sequence[Config] = (),
        priors: Sequence[Prior] = (),
    ) -> None:
        if strategy not in STRATEGIES:
            raise unknown("strategy", strategy, STRATEGIES)
        self._spaces = spaces = dict(spaces)
        first = [c for c in first if c.implementation in spaces and c.params in spaces[c.implementation]]
        self._first = iter(first)
        points = samplers.in_order(spaces) if strategy == "exhaustive" else samplers.shuffled(spaces, seed)
        self._rest = (samplers.config_at(spaces, point) for point in points)
        with _one_thread():
            self._gp = GPSampler(spaces, seed, priors, first) if strategy == "model" else None
        self._closed: set[Config] = set()
        self._deferral = Deferral()
        self._kept = set(first)  # never deferred, or never again

    def ask(self) -> Config | None:
        """The next config, or None when none is left. It may be called again before the last one is told."""
        modelled = iter(self._gp.propose, None) if self._gp else ()
        with _one_thread():
            config = next(
                (c for c in itertools.chain(self._first, modelled, self._rest) if c not in self._closed), None
            )
        if config is None:
            return self._deferral.pop()
        self._closed.add(config)
        if self._gp:
            self._gp.expect(config)
        return config

    def report(self, config: Config, *, launches: bool = True, spill_bytes: int | None = None) -> bool:
        """What compiling a config showed, before or after it was asked for. Returns whether that defers it.

        One that cannot launch or spills heavily is not to be tried now. It is proposed again when no other is left.
        """
        if not self._gp or (launches and spill_bytes is None):
            return False
        spill = (spill_bytes or 0) if launches else math.inf
        if not self._deferral.unpromising(config, spill) or config in self._kept:
            return False
        if config.params not in self._spaces.get(config.implementation, ()):
            return False
        if config in self._closed:
            self._gp.observe(config, None)  # the model was drawn here, so it must learn to look elsewhere
        else:
            self._gp.exclude(config)
        self._closed.add(config)
        self._kept.add(config)
        self._deferral.add(config, spill)
        return True

    def tell(self, config: Config, seconds: float | None) -> None:
        """A config's time, or None if it failed. It need not have been asked for. The latest result counts."""
        if seconds is not None and not 0 < seconds < math.inf:
            raise ValueError(f"a time is positive and finite, or None for a failure, not {seconds!r}")
        self._settle(config)
        if self._gp:
            self._gp.observe(config, seconds)

    def exclude(self, config: Config) -> None:
        """Never proposes this config, and learns nothing from that. It also withdraws one that was asked for."""
        self._settle(config)
        if self._gp:
            self._gp.exclude(config)

    def _settle(self, config: Config) -> None:
        self._closed.add(config)
        self._kept.add(config)
        self._deferral.discard(config)
