"""Turns our operators in an exported program into PyTorch's own, for runtimes that know only those."""

from collections.abc import Callable
from typing import Any

from fusetune_kernels.runtime.operators import decompositions


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """Returns a table for `ExportedProgram.run_decompositions`, which replaces each operator by its reference."""
    return dict(decompositions)
