"""Warnings that a job sees once, or as errors under FUSETUNE_STRICT=1."""

import os
import warnings
from collections.abc import Hashable

from fusetune_core.errors import FusetuneWarning

_given: set[Hashable] = set()


def warn_once(topic: Hashable, message: str) -> None:
    if os.environ.get("FUSETUNE_STRICT", "").strip().lower() in ("1", "true", "yes", "on"):
        raise FusetuneWarning(message)
    if topic not in _given:
        _given.add(topic)
        warnings.warn(message, FusetuneWarning, stacklevel=2)


def forget_warnings() -> None:
    _given.clear()
