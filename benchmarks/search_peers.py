"""Other tuners' strategies on a recording. As for ours, a repeated or forbidden config costs them no trial."""

import contextlib
import functools
import math
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusetune.search.recording import Recording
from fusetune_core.listed import Listed
from fusetune_core.types import Config

Times = Sequence[Any]  # seconds, or None for a failure
Places = tuple[int, ...]

_ARRANGED: dict[int, "Arranged"] = {}


class Arranged:
    """The largest implementation's rows, with each value replaced by its place in its parameter's sorted list."""

    def __init__(self, recording: Recording) -> None:
        spaces = [(name, space) for name, space in recording.spaces.items() if isinstance(space, Listed)]
        name, space = max(spaces, key=lambda pair: len(pair[1].rows))
        self.recording = recording
        self.sizes = {f"p{i}": len(values) for i, values in enumerate(space.parameters.values())}
        self.times: dict[Places, float | None] = {}
        for params in space:
            places = tuple(space.parameters[key].index(value) for key, value in params.items())
            self.times[places] = recording.times[Config.of(name, params)]

    @classmethod
    def of(cls, recording: Recording) -> "Arranged":
        if id(recording) not in _ARRANGED:
            _ARRANGED[id(recording)] = cls(recording)
        return _ARRANGED[id(recording)]

    @functools.cached_property
    def searchspace(self) -> Any:
        from kernel_tuner.searchspace import Searchspace

        def recorded(**params: int) -> bool:
            return tuple(params[name] for name in self.sizes) in self.times

        lists = {name: list(range(size)) for name, size in self.sizes.items()}
        return Searchspace(lists, recorded, max_threads=1024, framework="bruteforce")


def optuna_tpe(recording: Recording, trials: int, seed: int) -> Times:
    """Multivariate TPE. A suggestion that is forbidden or was tried moves to the nearest config that is neither."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = Arranged.of(recording)
    ranges = {name: optuna.distributions.IntDistribution(0, size - 1) for name, size in space.sizes.items()}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True))
    left, tried = np.random.default_rng(seed).permutation(list(space.times)), []
    while len(left) and len(tried) < trials:
        suggested = study.ask(ranges)
        study.tell(suggested, state=optuna.trial.TrialState.FAIL)  # TPE ignores it, and learns from what really ran
        nearest = np.abs(left - [suggested.params[name] for name in ranges]).sum(1).argmin()
        places, left = tuple(left[nearest].tolist()), np.delete(left, nearest, 0)
        tried.append(space.times[places])
        params = dict(zip(ranges, places, strict=True))
        study.add_trial(optuna.trial.create_trial(params=params, distributions=ranges, value=tried[-1] or math.inf))
    return tried


def kernel_tuner_vndx(recording: Recording, trials: int, seed: int) -> Times:
    """`hybrid_vndx` with its default settings, given milliseconds and its own cost for a failure."""
    from kernel_tuner.strategies import gen_hybrid_vndx

    space = Arranged.of(recording)
    tried: dict[Places, float | None] = {}

    def cost(places: Sequence[int], **_: Any) -> float:
        if len(tried) == min(trials, len(space.times)):
            raise StopIteration
        seconds = tried[tuple(places)] = space.times[tuple(places)]
        return sys.float_info.max if seconds is None else seconds * 1e3

    random.seed(seed)
    np.random.seed(seed)
    settings = {name: default for name, (_, default) in gen_hybrid_vndx._options.items()}
    with contextlib.suppress(StopIteration):
        gen_hybrid_vndx.HybridVNDX(space.searchspace, cost, **settings, verbose=False).run()
    return list(tried.values())


PEERS = {"Optuna TPE": optuna_tpe, "Kernel Tuner hybrid_vndx": kernel_tuner_vndx}
