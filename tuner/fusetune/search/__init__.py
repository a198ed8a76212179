"""Chooses which config to measure next. It sees only spaces and times, so it runs the same on a recording."""

from fusetune.search.priors import Prior
from fusetune.search.search import Search
from fusetune_core.types import STRATEGIES

__all__ = ["STRATEGIES", "Prior", "Search"]
