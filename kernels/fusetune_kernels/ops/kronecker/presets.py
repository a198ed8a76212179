"""The factor update's named sweeps."""

from fusetune_kernels.kernel import Sweep

_SIDES = [1024, 2048, 4096]
_SHAPES: Sweep = {"rows": _SIDES, "columns": _SIDES, "transpose": ["none", "0-1"]}

PRESETS: dict[str, list[Sweep]] = {
    "kronecker-full": [{"dtype": ["fp32"], "tf32": [False, True], **_SHAPES}, {"dtype": ["bf16"], **_SHAPES}],
}
