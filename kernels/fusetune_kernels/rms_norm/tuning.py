"""RMSNorm as the tuner and the runtime see it."""

from fusetune_core.axes import Axis
from fusetune_kernels.backends import folders
from fusetune_kernels.description import Kernel
from fusetune_kernels.norms import geometry, problems, spaces
from fusetune_kernels.rms_norm import presets, reference

KERNEL = Kernel(
    name="rms_norm",
    summary="Root-mean-square normalisation",
    axes=(
        *problems.AXES,
        Axis("rounding", "once", "option", geometry.ROUNDINGS, "where the result is rounded, which differs by model"),
        Axis("residual", False, "option", help="add a residual first, and return the sum too"),
    ),
    added_axes=problems.ADDED_AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    reference=lambda problem, *args: reference.norm(*args),
    implementations=folders.implementations("rms_norm", spaces),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("rms_norm", "norms"),
    presets=presets.PRESETS,
    from_model=presets.from_model,
)
