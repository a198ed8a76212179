"""Runs as a job's Python starts, and hooks Triton's autotuner if the job imports it.

It imports neither Triton nor torch, since a script may still have variables to set for them.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import(name: str) -> Any:
    if importlib.util.find_spec("fusetune_kernels") is None:  # the job runs in another environment than `tune`
        sys.path.append(os.path.normpath(os.path.join(_HERE, "..", "..", "..")))
    return importlib.import_module(f"fusetune_kernels.{name}")


def _hook(module: Any) -> None:
    """torch may be halfway through its own import, so ours waits for the first launch."""
    triton_run = module.Autotuner.run
    ours: list[Any] = []

    def run(*args: Any, **keywords: Any) -> Any:
        if not ours:
            ours.append(_import("external.adopted.hook").hooked(triton_run))
            if module.Autotuner.run is run:  # a library may have wrapped it since
                module.Autotuner.run = ours[0]
        return ours[0](*args, **keywords)

    module.Autotuner.run, module.Autotuner._fusetune_hooked = run, True
    if "://" in os.environ.get("FUSETUNE_CONFIGS", ""):
        _fetch_early(module.Autotuner)


def _fetch_early(autotuner: Any) -> None:
    """Importing ours fetches the tables. A launch must not wait for the network, so defining a kernel does it."""
    define = autotuner.__init__

    @functools.wraps(define)
    def fetch_and_define(*args: Any, **keywords: Any) -> None:
        _import("runtime.tables")
        define(*args, **keywords)

    autotuner.__init__ = fetch_and_define


def _repair(module: Any) -> None:
    if sys.modules["triton.knobs"].runtime.interpret:
        _import("backends.triton.interpreter").repair_if_on()


_AFTER = {"triton.runtime.autotuner": _hook, "triton.runtime.interpreter": _repair}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _AFTER:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _AFTER[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


if os.environ.get("FUSETUNE_ON_MISS"):
    sys.meta_path.insert(0, _Finder())

# The environment's own `sitecustomize`, which this one hides, still runs.
_spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [p for p in sys.path if os.path.abspath(p) != _HERE])
if _spec is not None and _spec.loader is not None:
    _ours, sys.modules["sitecustomize"] = sys.modules["sitecustomize"], importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sitecustomize"])
