"""The tuner: plan, search, measure, store and select."""

import fusetune_core  # noqa: F401  # makes the old import paths work

__version__ = "0.1.0"
