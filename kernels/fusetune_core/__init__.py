"""The types that every part of fusetune shares, the table format and lookup. Standard library only."""

from fusetune_core import moved

moved.install()
