"""Loads a user's kernel, and reports a mistake in it with its file and line."""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from importlib.metadata import EntryPoint
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from fusetune_core.errors import InputError, unknown
from fusetune_core.space import Space
from fusetune_kernels.external.tuned import Tuned
from fusetune_kernels.kernel import Implementation, Kernel

_OURS = Path(__file__).parents[1]
_LIBRARIES = (
    "<",
    str(_OURS),
    str(_OURS.with_name("fusetune_core")),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def from_file(path: str, attribute: str) -> Kernel:
    """The kernel called `attribute` in a Python file. With no attribute, the file must hold exactly one."""
    file = Path(path).expanduser()
    try:
        file.open().close()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    file = file.resolve()
    names = vars(_module(file))
    kernels = {name: kernel for name, value in names.items() if (kernel := _kernel_of(value))}
    if attribute in kernels:
        return _guarded(kernels[attribute], file)
    if attribute in names:
        raise InputError(f"{path}:{attribute} is not a kernel: decorate it with @fk.autotune, or make it an fk.Kernel")
    if attribute:
        raise unknown(f"kernel in {path}:", attribute, kernels)
    if len(set(kernels.values())) != 1:
        raise InputError(f"say which kernel, as in {path}:NAME. The file holds: {', '.join(kernels) or '(none)'}")
    return _guarded(next(iter(kernels.values())), file)


def from_entry_point(point: EntryPoint) -> Kernel:
    with _blame(f"the entry point {point.name} = {point.value}", None):
        kernel = _kernel_of(point.load())
    if kernel is None:
        raise InputError(f"the entry point {point.name} = {point.value} is not a kernel")
    if kernel.name != point.name:
        raise InputError(f"the entry point {point.name} must have its kernel's name, {kernel.name}: tables go by it")
    return _guarded(kernel, Path(sys.modules[point.module].__file__ or point.module))


def _kernel_of(value: object) -> Kernel | None:
    if type(value).__name__ == "Heuristics":  # Triton's, applied over the decorator
        return _kernel_of(vars(value)["fn"])
    return value.description if isinstance(value, Tuned) else value if isinstance(value, Kernel) else None


class _FromSource(SourceFileLoader):
    """Never reads cached bytecode, which misses a same-sized edit within one second that the source hash sees."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


@functools.cache
def _module(file: Path) -> ModuleType:
    """Runs the file once, as `import` would from its own folder, and never in place of another module."""
    name = file.stem
    imported = sys.modules.get(name)
    if imported is not None and getattr(imported, "__file__", None) == str(file):
        return imported
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    found = importlib.util.find_spec(name) if imported is None and name.isidentifier() else None
    if found is None or found.origin != str(file):
        name = f"_fusetune_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    loader = _FromSource(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _blame(str(file), file):
            loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextlib.contextmanager
def _blame(what: str, file: Path | None) -> Iterator[None]:
    """Turns an error into an InputError that starts with the user's innermost line, or failing that with `what`."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        detail = str(error)
        if isinstance(error, SyntaxError) and error.filename:
            frames, detail = [*frames, (error.filename, error.lineno)], error.msg
        theirs = [(name, line) for name, line in frames if name == str(file) or not name.startswith(_LIBRARIES)]
        if not theirs and isinstance(error, SyntaxError):
            theirs = frames
        where = "{}, line {}".format(*theirs[-1]) if theirs else what
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{where}: {kind}{detail}") from error


@functools.cache
def _guarded(kernel: Kernel, file: Path) -> Kernel:
    """The same kernel, whose descriptive functions report mistakes. A failed launch is a trial's result instead."""

    def guard(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def guarded(*args: Any) -> Any:
            try:
                return function(*args)
            except (Exception, SystemExit):
                # A wrong signature raises before any of the user's lines runs, so the definition is to blame.
                code = getattr(inspect.unwrap(function), "__code__", None)
                where = f"{code.co_filename}, line {code.co_firstlineno}" if code else f"{file}: {kernel.name}"
                with _blame(where, file):
                    raise

        return guarded

    def implementation(each: Implementation) -> Implementation:
        def space(*args: Any) -> Space | None:
            given = each.space(*args)
            return replace(given, constraint=guard(given.constraint)) if given and given.constraint else given

        return replace(each, space=guard(space), default=guard(each.default))

    with _blame(f"{file}: {kernel.name}", file):
        names = ("make_inputs", "reference", "bytes", "flops", "normalize", "from_model")
        functions: dict[str, Any] = {name: guard(getattr(kernel, name)) for name in names}
        sources = tuple(map(Path, kernel.sources)) or (file,)
        for source in (*sources, *(path for each in kernel.implementations for path in each.sources)):
            Path(source).stat()
        implementations = tuple(map(implementation, kernel.implementations))
        return replace(kernel, implementations=implementations, sources=sources, **functions)
