"""Checks a config's outputs against the reference before it is timed."""
