"""The tuner: plan, search, measure, store and select."""

import importlib

import fusetune_core  # noqa: F401  # makes the old import paths work

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """These load torch or NumPy, which the server and most commands do without."""
    if module := {"verify": "verification", "bench": "microbench.api"}.get(name):
        return getattr(importlib.import_module(f"fusetune.{module}"), name)
    raise AttributeError(f"module 'fusetune' has no attribute {name!r}")
