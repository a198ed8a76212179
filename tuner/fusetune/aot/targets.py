"""The GPUs that kernels can be compiled for on a machine that has none."""

from typing import NamedTuple

from fusetune_core.errors import unknown
from fusetune_core.gpus import shared_limit
from fusetune_core.types import Device


class Target(NamedTuple):
    device: Device  # a typical card: a space or a default may depend on the number of SMs
    shared_bytes: int  # the most that one block may ask for


TARGETS = {
    arch: Target(Device("cuda", name, arch, units), shared_limit(arch))
    for arch, name, units in (
        ("sm_80", "A100", 108),
        ("sm_86", "A40", 84),
        ("sm_89", "L40S", 142),
        ("sm_90", "H100", 132),
        ("sm_100", "B200", 148),
        ("sm_120", "RTX 5090", 170),
        ("gfx942", "MI300X", 304),
    )
}


def find_target(name: str) -> Target:
    """By architecture (`sm_90`, `sm90`, `sm_90a`) or by its typical card."""
    plain = name.strip().lower().replace("_", "").replace("-", "").replace(" ", "")
    for arch, target in TARGETS.items():
        bare = arch.replace("_", "")
        if plain in (bare, f"{bare}a", target.device.name.lower().replace(" ", "")):
            return target
    raise unknown("target", name, TARGETS)
