"""Turns our operators in an exported program into PyTorch's own, for runtimes that know only those."""

from torch.export import ExportedProgram

from fusetune_kernels.runtime.operators import decomposing


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Returns a copy of the program in which each `torch.ops.fusetune` operator is replaced by its reference."""
    token = decomposing.set(True)
    try:
        return program.run_decompositions({})
    finally:
        decomposing.reset(token)
