"""Checks and times any functions against the first of them, with the tuner's own worker, checks and timers."""
