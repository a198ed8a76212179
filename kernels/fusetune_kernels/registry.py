"""Finds a kernel's description: built in, in a user's file, or registered by a package."""

import importlib
from importlib.metadata import entry_points

from fusetune_core.errors import InputError, unknown
from fusetune_core.shapes import RECORDED
from fusetune_kernels.backends.folders import OPS
from fusetune_kernels.external import loading
from fusetune_kernels.external.adopted import recorded
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.runtime.generic_operator import kernels


def _built_in() -> dict[str, Kernel]:
    """Every kernel in an operation's `description.py`."""
    folders = (path.parent.name for path in OPS.glob("*/description.py"))
    modules = (importlib.import_module(f"fusetune_kernels.ops.{folder}.description") for folder in folders)
    return {each.name: each for module in modules for each in vars(module).values() if isinstance(each, Kernel)}


_KERNELS = _built_in()
BUILT_IN = tuple(sorted(_KERNELS))
GROUP = "fusetune.kernels"


def kernel_names() -> list[str]:
    """The built-in kernels, then those that installed packages register."""
    return [*BUILT_IN, *sorted(entry_points(group=GROUP).names - set(BUILT_IN))]


def find_kernel(reference: str) -> Kernel:
    """The kernel that a user means by a name or by `path/to/file.py:name`. Workers find theirs by the same text."""
    reference = reference.strip()
    if reference.startswith(RECORDED):
        return recorded.from_reference(reference)
    if (name := _plain(reference)) in BUILT_IN:
        return _KERNELS[name]
    kernel = _users(reference)
    if _plain(kernel.name) in BUILT_IN:
        raise InputError(f"{reference} is named {kernel.name!r}, like a built-in kernel: give it another `name`")
    return kernel


def _users(reference: str) -> Kernel:
    path, _, attribute = reference.rpartition(":")
    if path.lower().endswith(".py"):
        return loading.from_file(path, attribute)
    if reference.lower().endswith(".py"):
        return loading.from_file(reference, "")
    for point in entry_points(group=GROUP):
        if _plain(point.name) == _plain(reference):
            return loading.from_entry_point(point)
    for kernel in reversed(list(kernels.values())):  # so that `fk.warmup` finds the kernels that a job has defined
        if kernel.name == reference and type(kernel) is Kernel:
            return kernel
    raise unknown("kernel", reference, kernel_names())


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")
