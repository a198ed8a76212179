"""A hash of a candidate's code, which says whether it is the same in two commits."""

import hashlib
import inspect
import itertools
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fusetune_kernels._torch_compat import uncompiled
from fusetune_kernels.fingerprint import fingerprint, hash_bytes

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 1000
_SCALARS = (bool, int, float, complex, str, bytes, type(None))


def code_hash(candidate: object) -> str:
    """Covers the user's own code that it reaches, its closures' values, and the versions of the libraries it names.

    A global of its file counts by the statement that sets it, and not by its value. Returns nothing if it reaches
    too much to read.
    """
    parts: list[str] = []
    functions: list[FunctionType] = []
    waiting, seen = [candidate], {}
    while waiting:
        if isinstance(value := waiting.pop(), _SCALARS):
            parts.append(repr(value))
        elif id(value) not in seen:
            seen[id(value)] = value
            if len(seen) > _MOST_OBJECTS:
                return ""
            if isinstance(value, FunctionType) and _is_own(value) and Path(value.__code__.co_filename).is_file():
                functions.append(value)
            waiting += _reached(value)
    parts.append(fingerprint((), functions))
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:12]


def _module(value: Any) -> ModuleType | None:
    return value if isinstance(value, ModuleType) else sys.modules.get(str(getattr(value, "__module__", "")))


def _is_own(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return not value.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    module = _module(value)
    if module is None or module.__name__ == "__main__":
        return True
    return not str(getattr(module, "__file__", None) or _LIBRARIES[0]).startswith(_LIBRARIES)


def _version(value: Any) -> str:
    package = (module := _module(value)) and module.__name__.partition(".")[0]
    return f"{package} {getattr(sys.modules.get(package or ''), '__version__', '')}"


def _reached(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from itertools.chain.from_iterable(itertools.islice(value.items(), _MOST_ITEMS))
    elif isinstance(value, tuple | list):
        yield from (len(value), *value[:_MOST_ITEMS])
    elif compiled := uncompiled(value):
        yield from (*compiled, _version(torch))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, FunctionType) and _is_own(value):
        yield from _used_by(value)
    elif isinstance(value, type) and _is_own(value):
        members = (getattr(each, "__func__", each) for each in vars(value).values())
        yield from (*value.__bases__, *(each for each in members if isinstance(each, FunctionType)))
    elif isinstance(value, ModuleType | type) or inspect.isroutine(value):
        yield f"{getattr(value, '__name__', '')} of {_version(value)}"
        file = getattr(_module(value), "__file__", None) or ""
        if _is_own(value) and file.endswith(".so"):
            yield hash_bytes([Path(file)])
        yield getattr(value, "__wrapped__", None) if inspect.isroutine(value) else None
    else:
        yield type(value)
        own = getattr(value, "__dict__", {})
        inner = [own[name] for name in ("fn", "__wrapped__", "py_func") if name in own]  # Triton's and Numba's
        yield inner or (own if callable(value) or _is_own(type(value)) else str(getattr(value, "shape", "")))


def _used_by(function: FunctionType) -> Iterator[Any]:
    code, in_a_file = function.__code__, Path(function.__code__.co_filename).is_file()
    names = list(_names(code))
    closed = []
    for cell in function.__closure__ or ():
        try:
            closed.append(cell.cell_contents)
        except ValueError:  # not set yet
            continue
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    yield from (function.__defaults__, function.__kwdefaults__, *closed, None if in_a_file else code)
    yield from (each for each in named if not (in_a_file and isinstance(each, _SCALARS)))
    modules = [each for each in (*named, *closed) if isinstance(each, ModuleType) and _is_own(each)]
    for module in modules:
        for member in (vars(module)[name] for name in names if name in vars(module)):
            if isinstance(member, ModuleType) and _is_own(member) and member not in modules:
                modules.append(member)
            yield member


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()
