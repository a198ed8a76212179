"""Pickles functions for the worker, which must never import the script that is running the benchmark."""

import contextlib
import importlib.util
import io
import linecache
import marshal
import os
import sys
import threading
from collections.abc import Iterator
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from fusetune_core.errors import InputError
from fusetune_kernels._torch_compat import uncompiled


class Shipper:
    """`sources` gathers the text of code that is in no file, such as a notebook's."""

    def __init__(self, caller: str) -> None:
        self.sources: dict[str, list[str]] = {}
        self._caller = caller

    def pack(self, what: str, value: Any) -> bytes:
        file = io.BytesIO()
        try:
            with contextlib.ExitStack() as undo:
                _Pickler(file, self.sources, self._caller, undo).dump(value)
        except Exception as error:
            raise InputError(
                f"{what} cannot be sent to the worker process: {error!s:.200}. "
                "Create that object inside the function, or keep it in a module that the function imports"
            ) from None
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, sources: dict[str, list[str]], caller: str, undo: contextlib.ExitStack):
        super().__init__(file)
        self._sources, self._caller, self._undo = sources, caller, undo

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which Triton and our messages need
            if not os.path.isfile(value.co_filename):
                self._sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is threading.local:  # the worker's thread has its own
            return threading.local, ()
        if found := uncompiled(value):
            return partial(torch.compile, **found[1]), (found[0],)
        if type(value).__name__ == "JITFunction":  # it holds locks, and whatever it has compiled
            names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
            kind: Any = type(value)
            return partial(kind, **{name: getattr(value, name) for name in names}), (value.fn,)
        if isinstance(value, ModuleType) and _is_loose_extension(value):
            return _load_extension, (value.__name__, value.__file__)
        if isinstance(value, BuiltinFunctionType) and _is_loose_extension(module := sys.modules.get(value.__module__)):
            return getattr, (module, value.__name__)
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name in sys.modules and name != "__main__" and (name == self._caller or not _importable(name)):
                self._undo.enter_context(_by_value(sys.modules[name]))
        return super().reducer_override(value)


@contextlib.contextmanager
def _by_value(module: ModuleType) -> Iterator[None]:
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _is_loose_extension(module: ModuleType | None) -> bool:
    """Such as `torch.utils.cpp_extension.load_inline` builds."""
    if module is None or not str(vars(module).get("__file__")).endswith(".so"):
        return False
    return not _found(module.__name__.partition(".")[0], tuple(sys.path))


@cache
def _load_extension(name: str, file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _importable(name: str) -> bool:
    """Not a module that was loaded from a path that no import would search."""
    return not getattr(sys.modules[name], "__file__", None) or _found(name.partition(".")[0], tuple(sys.path))


@cache
def _found(package: str, path: tuple[str, ...]) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)
