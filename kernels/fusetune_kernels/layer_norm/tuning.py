"""LayerNorm as the tuner and the runtime see it."""

from fusetune_core.axes import Axis
from fusetune_kernels.backends import folders
from fusetune_kernels.description import Kernel
from fusetune_kernels.layer_norm import presets, reference
from fusetune_kernels.norms import problems, spaces

KERNEL = Kernel(
    name="layer_norm",
    summary="Layer normalisation",
    axes=(
        *problems.AXES,
        Axis("bias", "same", "option", problems.PARAMETER_DTYPES, "the bias's dtype"),
    ),
    added_axes=problems.ADDED_AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    reference=lambda problem, *args: reference.norm(*args),
    implementations=folders.implementations("layer_norm", spaces),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("layer_norm", "norms"),
    presets=presets.PRESETS,
    from_model=presets.from_model,
)
