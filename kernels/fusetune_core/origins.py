"""What it takes to find a kernel again that is not installed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusetune_core.types import Problem


@dataclass(frozen=True)
class Origin:
    """Where one user's sweep found a kernel: at `reference`, a FILE.py:NAME, or else in a recording's `launches`."""

    kernel: str
    user: str
    reference: str = ""
    choices: Mapping[str, Any] = field(default_factory=dict)  # --expand, --exclude and --include
    launches: Mapping[Problem, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
