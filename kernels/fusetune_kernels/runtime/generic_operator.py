"""`fusetune::call`, the operator of every kernel that has none of its own.

A call becomes lists of tensors, integers and floats, and a text that says how to put them together again. Its results
become a list of tensors: the outputs, the new values of the arguments that it updates, and last an empty tensor whose
shape says whether the outputs were a tuple, and which of them were not None.
"""

from __future__ import annotations

import ast
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from fusetune_core.errors import InputError
from fusetune_kernels._torch_compat import constant_result
from fusetune_kernels.fingerprint import fingerprint
from fusetune_kernels.runtime.tensors import is_plain, tensors_among

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel

Tensor = torch.Tensor

SCHEMA = "(str kernel, Tensor[] tensors, SymInt[] integers, float[] floats, str structure) -> Tensor[]"

kernels: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()
_namesakes: dict[str, Iterator[int]] = defaultdict(itertools.count)
_constants: dict[str, Any] = {}


def enrol(kernel: Kernel) -> str:
    """Returns the text by which a graph names this kernel: its name, and a number if it is not the first of that."""
    number = next(_namesakes[kernel.name])
    handle = f"{kernel.name}#{number}" if number else kernel.name
    kernels[handle] = kernel
    return handle


@constant_result
def _code_hash(handle: str) -> str:
    """Compiled graphs are cached on disk by their text, and they hold the kernel's backward pass."""
    kernel = kernels[handle]
    return fingerprint(kernel.sources, filter(None, (kernel.reference, kernel.setup_context, kernel.backward)))


@constant_result
def _spell(value: Any) -> str:
    text = repr(value).replace("\n", " ")
    while type(_constants.setdefault(text, value)) is not type(value) or _constants[text] != value:
        text += " "
    return text


def _flatten(value: Any, lists: tuple[list[Any], list[Any], list[Any]], words: list[str]) -> None:
    if isinstance(value, Tensor):
        lists[0].append(value)
        words.append("tensor")
    elif type(value) in (int, torch.SymInt):
        lists[1].append(value)
        words.append("integer")
    elif isinstance(value, float | torch.SymFloat):
        lists[2].append(value)
        words.append("float")
    elif isinstance(value, tuple) or hasattr(type(value), "__dataclass_fields__"):
        items = value if isinstance(value, tuple) else [getattr(value, name) for name in value.__dataclass_fields__]
        words.append(f"{len(items)} {_spell(type(value))}")
        for item in items:
            _flatten(item, lists, words)
    else:
        words.append(f"= {_spell(value)}")


def _unflatten(words: Iterator[str], lists: dict[str, Iterator[Any]]) -> Any:
    kind, _, text = next(words).partition(" ")
    if kind in lists:
        return next(lists[kind])
    if kind == "=":
        return _constants[text] if text in _constants else ast.literal_eval(text)
    items, build = [_unflatten(words, lists) for _ in range(int(kind))], _constants[text]
    if issubclass(build, tuple):
        return getattr(build, "_make", build)(items)
    return build(**dict(zip(build.__dataclass_fields__, items, strict=True)))


_spell(tuple)


def call(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    """Dynamo traces this function."""
    lists: tuple[list[Any], list[Any], list[Any]] = [], [], []
    words = [_code_hash(kernel.handle)]
    _flatten(args, lists, words)
    results = torch.ops.fusetune.call.default(kernel.handle, *lists, "\n".join(words))
    updated = kernel.updated(*args)
    for at, t in enumerate(updated):
        t.copy_(results[at - len(updated) - 1])
    return restore(results, args)


def decode(*flat: Any) -> tuple[Kernel, tuple[Any, ...]]:
    handle, *lists, structure = flat
    if handle not in kernels:
        raise InputError(f"this graph calls the kernel {handle}: import the module that defines it first")
    try:
        named = dict(zip(("tensor", "integer", "float"), map(iter, lists), strict=True))
        return kernels[handle], _unflatten(iter(structure.split("\n")[1:]), named)
    except (KeyError, ValueError, SyntaxError) as error:
        raise InputError(
            f"this graph gives {handle} an object that only the process that traced it has: {error}"
        ) from None


def compute(how: Callable[[Kernel, tuple[Any, ...]], Any], kernel: Kernel, args: tuple[Any, ...]) -> Any:
    given = tensors_among(args)
    args = tuple([arg.clone() if at in kernel.mutates and arg is not None else arg for at, arg in enumerate(args)])
    results = how(kernel, args)
    several = isinstance(results, tuple | list)
    outputs = list(results) if several else [results]
    structure = given[0].new_empty((0, int(several), *(int(each is not None) for each in outputs)), dtype=torch.uint8)
    flat: list[Tensor] = []
    for t in (*tensors_among(outputs), *kernel.updated(*args)):
        # An operator's results have the strides of its fake's, and share memory with nothing else.
        dense = t if kernel.outputs else t.contiguous()
        shared = not is_plain(t) or any(is_plain(other) and _memory(other) == _memory(t) for other in (*given, *flat))
        flat.append(dense.clone() if shared or dense.storage_offset() else dense)
    return [*flat, structure]


def _memory(t: Tensor) -> int:
    return t.untyped_storage().data_ptr()


def restore(results: Any, args: tuple[Any, ...]) -> Any:
    _, several, *present = results[-1].shape
    outputs: list[Any] = []
    for there in present:
        outputs.append(results[sum(present[: len(outputs)])] if there else None)
    return tuple(outputs) if several else outputs[0]
