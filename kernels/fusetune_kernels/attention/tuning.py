"""Attention as the tuner and the runtime see it."""

from fusetune_core.space import Space
from fusetune_kernels.attention import presets, problems, reference, sdpa, spaces
from fusetune_kernels.backends import folders
from fusetune_kernels.description import Kernel

KERNEL = Kernel(
    name="attention",
    summary="Flash attention",
    axes=problems.AXES,
    normalize=problems.normalize,
    make_inputs=problems.make_inputs,
    reference=lambda p, *args: (reference.backward if p.pass_ == "backward" else reference.forward)(*args),
    implementations=folders.implementations(
        "attention",
        spaces,
        space=lambda p, device: Space({"backend": sdpa.backends(p, device)}),
        default=lambda p, device: {"backend": sdpa.default_backend(p, device)},
    ),
    bytes=problems.moved_bytes,
    flops=problems.flops,
    sources=folders.sources("attention"),
    presets=presets.PRESETS,
    from_model=presets.from_model,
)
