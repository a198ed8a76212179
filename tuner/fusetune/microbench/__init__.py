"""Microbenchmarks: `fusetune.bench` and `tune bench`."""
