"""The tuner: plan, search, measure, store and select."""

import importlib

import fusetune_core  # noqa: F401  # makes the old import paths work

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """`verify` needs torch, which the server and most commands must not load."""
    if name == "verify":
        return importlib.import_module("fusetune.verification").verify
    raise AttributeError(f"module 'fusetune' has no attribute {name!r}")
