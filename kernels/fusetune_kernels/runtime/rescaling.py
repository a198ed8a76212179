"""Fits another device's config to this one's number of SMs or threads."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fusetune_core.types import Config, Device, Problem

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel


def rescaled(kernel: Kernel, problem: Problem, device: Device, config: Config, units: int) -> Config:
    """`config`, which was tuned with `units` SMs or threads, for `device`.

    Only a number that the space offers with those units, and not with the device's, is changed: to the one nearest in
    proportion. So 8 threads of 8 become 6 of 6, and 264 programs on 132 SMs become 228 on 114.
    """
    if units < 1 or units == device.units:
        return config
    ours, theirs = (
        kernel.spaces(problem, each).get(config.implementation) for each in (device, replace(device, units=units))
    )
    if ours is None or theirs is None:
        return config
    params = config.params
    for name, value in config.values:
        offered: list[Any] = [each for each in ours.parameters.get(name, ()) if type(each) is int]
        if type(value) is int and offered and value not in offered and value in theirs.parameters.get(name, ()):
            params[name] = min((abs(each - value * device.units / units), each) for each in offered)[1]
    return Config.of(config.implementation, params)
