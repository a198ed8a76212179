"""The tuner: plan, search, measure, store and select."""

__version__ = "0.1.0"
