"""Keeps the import paths of earlier releases working. Pickled models name some of them."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "fusetune_core.words": "fusetune_core.types",
    "fusetune_kernels.description": "fusetune_kernels.kernel",
    "fusetune_kernels.custom": "fusetune_kernels.external",
    "fusetune_kernels.custom.decorator": "fusetune_kernels.external.decorator",
    "fusetune_kernels.runtime.observe": "fusetune_kernels.runtime.tracing",
    "fusetune.execute": "fusetune.sweep",
    "fusetune.execute.outcomes": "fusetune.sweep.outcomes",
    "fusetune.execute.sweep": "fusetune.sweep.sweep",
}
RENAMED = {
    "fusetune.measure.Bench": "fusetune.aot.worker:PrecompilingWorker",
    "fusetune.select.Standings": "fusetune.stats.verdict:Comparisons",
    "fusetune.store.round_json": "fusetune_core.records:Round.to_json",
}
for _old, _new in {
    "attention": "attention",
    "kronecker": "kronecker",
    "layer_norm": "norm",
    "rms_norm": "norm",
    "rope": "rope",
}.items():
    MOVED[f"fusetune_kernels.{_old}"] = f"fusetune_kernels.ops.{_new}"
    MOVED[f"fusetune_kernels.{_old}.api"] = f"fusetune_kernels.ops.{_new}.api"


class _Moved(MetaPathFinder, Loader):
    """An old name imports as an empty package that finds its attributes in the new module."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = importlib.import_module(MOVED[module.__name__]).__getattribute__


def renamed(module: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` for a module that has names in RENAMED."""

    def find(name: str) -> Any:
        if f"{module}.{name}" not in RENAMED:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(RENAMED[f"{module}.{name}"])

    return find


def install() -> None:
    sys.meta_path.append(_Moved())
