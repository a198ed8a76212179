"""Recognises a call that repeats an earlier one, in a third of the time that routing it and building its key take.

The tensors are compared by the C++ guards that `torch.compile` uses: type, sizes, strides, dtype, device,
`requires_grad`, and the dispatch keys in force, which show autocast, tracing, torch.func and inference mode.
"""

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from fusetune_kernels.backends.routes import PLAIN
from fusetune_kernels.description import Launch
from fusetune_kernels.runtime import dispatch, tables
from fusetune_kernels.runtime.observe import Call, observers, report

_ALIKE = 8  # layouts and dtypes that are kept for one size

_guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_threads = torch.get_num_threads
_deterministic = torch._C._get_deterministic_algorithms
_grad_enabled = torch.is_grad_enabled


class Known(NamedTuple):
    launch: Launch
    form: Any
    call: Call
    matches: Callable[..., bool]
    given: Callable[[tuple[Any, ...]], tuple[Any, ...]]  # picks the arguments that are not None


class Shortcuts:
    """For a kernel whose first five arguments are tensors or None, and whose last is its form."""

    def __init__(self, dispatcher: dispatch.Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._known: dict[Hashable, tuple[Known, ...]] = {}
        tables.on_change.append(self._forget)

    def _forget(self) -> None:
        self._known = {}

    def find(self, form: Hashable, a: Any, b: Any, c: Any, d: Any = None, e: Any = None) -> Known | None:
        """What `run` launched for such a call, if it has met one. The caller must then launch it."""
        if _compiling() or type(a) not in PLAIN or _dispatch_modes() or forward_ad._current_level >= 0:
            return None
        key = form, a.numel(), b is None, c is None, d is None, e is None, _threads(), _deterministic(), _grad_enabled()
        for known in self._known.get(key, ()):
            if known.matches(*known.given((a, b, c, d, e))):
                if observers:
                    report(known.call)
                return known
        return None

    def run(self, key: Hashable, *args: Any, form: Hashable = None) -> Any:
        """The dispatcher's call, remembered. It must be one that goes straight to the kernel, and `find` missed.

        `form` is what `find` is given for such a call, if that holds more than the last argument.
        """
        table = self._known  # taken first: a call that began under an old table stores its choice in the old dict
        result = self._dispatcher(key, *args)
        if _guards is None or _dispatch_modes() or (prepared := self._dispatcher.prepared(key)) is None:
            return result
        places = [at for at in range(5) if args[at] is not None]
        given: Any = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
        tensors = given(args)
        if len(set(map(id, tensors))) == len(tensors):  # the guards never match one tensor given twice
            matches = _guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            absent, state = (each is None for each in args[1:5]), (_threads(), _deterministic(), _grad_enabled())
            size = args[-1] if form is None else form, args[0].numel(), *absent, *state
            if len(table) >= dispatch.MAX_REMEMBERED:
                table.clear()
            table[size] = (
                Known(prepared[0], args[-1], prepared[1], matches, given),
                *table.get(size, ())[: _ALIKE - 1],
            )
        return result
