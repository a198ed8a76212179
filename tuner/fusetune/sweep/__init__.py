"""Runs a plan: searches each problem on a device, stores every trial as it ends, and closes with a round."""

from fusetune.sweep.local import tune_problems
from fusetune.sweep.outcomes import Outcome, Report, Settings

__all__ = ["Outcome", "Report", "Settings", "tune_problems"]
