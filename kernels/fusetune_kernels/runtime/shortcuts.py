"""Recognises a call that repeats an earlier one, in a fraction of the time that routing it takes.

The tensors are compared by the C++ guards that `torch.compile` uses: type, sizes, strides, dtype, device,
`requires_grad` and dispatch keys. The keys show lazy negation, autocast, tracing and torch.func. The guards
overlook the modes of `make_fx` and of fake tensors, so modes are asked about separately.

A loop over the arguments would cost as much as a small kernel. So, as Triton does for its launches, the function that
looks at them is written out for the signatures that a kernel has met. Its text holds only positions and our own names.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch

from fusetune_kernels import _torch_compat as compat
from fusetune_kernels.runtime import dispatch, tables
from fusetune_kernels.runtime.tracing import Call, observers, report

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel, Launch

Route = Callable[["Kernel", tuple[Any, ...]], Any]
# For each argument: None, a constant's type, or a tensor's type with the position where that tensor first appears.
Signature = tuple[Any, ...]

MAX_KERNELS, MAX_SIGNATURES = 1024, 32
_ALIKE = 8  # layouts and dtypes that are kept for one shape
_lock = threading.Lock()

_FUNCTION = """
def shortcut(kernel, args):
    if {dual_level} >= 0 or dispatch_modes():
        return route(kernel, args)
    {blocks}
    return route(kernel, args)
"""
_BLOCK = """
    if len(args) == {count}:
        {names}, = args
        if {fits}:
            try:
                alike = met{block}[{key}]
            except (KeyError, TypeError, RuntimeError, AttributeError):
                alike = ()
            for matches, launch, call in alike:
                if matches({tensors}):
                    if observers:
                        report(call)
                    return launch({names})
"""
_NAMES = {
    "forward_ad": torch.autograd.forward_ad,
    "dispatch_modes": compat.dispatch_modes,
    "threads": torch.get_num_threads,
    "deterministic": compat.deterministic,
    "grad_enabled": torch.is_grad_enabled,
    "observers": observers,
    "report": report,
}


class Shortcut:
    """One kernel's earlier calls. `call(kernel, args)` repeats one of them, or else hands over to `route`."""

    def __init__(self, kernel: Kernel, route: Route) -> None:
        self.call, self._varying = route, kernel.hooks.varying
        self._scope: dict[str, Any] = {**_NAMES, "route": route, "settings": kernel.hooks.settings}
        self._signatures: dict[Signature, tuple[Callable[..., Hashable], dict[Hashable, Any]]] = {}
        self._blocks = ""

    def remember(self, args: tuple[Any, ...], launch: Launch, call: Call) -> None:
        first = {id(arg): at for at, arg in reversed(list(enumerate(args))) if isinstance(arg, torch.Tensor)}
        signature = tuple(
            None if arg is None else (type(arg), first[id(arg)]) if id(arg) in first else type(arg) for arg in args
        )
        with _lock:
            if signature not in self._signatures:
                if compat.TensorGuards is None or len(self._signatures) >= MAX_SIGNATURES:
                    return
                self._add(signature)
        key_of, met = self._signatures[signature]
        if len(met) >= dispatch.MAX_REMEMBERED:
            met.clear()
        key, tensors = key_of(*args), [args[at] for at in sorted(first.values())]
        matches = compat.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        met[key] = ((matches, launch, call), *met.get(key, ())[: _ALIKE - 1])

    def _add(self, signature: Signature) -> None:
        block, fits, key = len(self._signatures), [], []
        tensors: list[str] = []
        for at, kind in enumerate(signature):
            self._scope[f"type{block}_{at}"] = kind
            if kind is None:
                fits.append(f"a{at} is None")
            elif not isinstance(kind, tuple):
                fits.append(f"type(a{at}) is type{block}_{at}")
                key += [f"a{at}"] * (at not in self._varying)
            elif kind[1] != at:  # the guards never match one tensor given twice
                fits.append(f"a{at} is a{kind[1]}")
            else:
                fits.append(f"a{at} is not None")
                tensors.append(f"a{at}")
        # The guards abort the process on a nested tensor. Its shape raises instead, and so does what is no tensor.
        key += [f"{tensors[0]}.shape", *(f"{name}.is_nested" for name in tensors[1:])]
        key += ["threads()", "deterministic()", "grad_enabled()"]
        key += ["settings()"] * (self._scope["settings"] is not None)
        names, key_text = ", ".join(f"a{at}" for at in range(len(signature))), ", ".join(key)
        met = self._scope[f"met{block}"] = {}
        self._signatures[signature] = eval(f"lambda {names}: ({key_text})", self._scope), met
        texts = {"fits": " and ".join(fits), "tensors": ", ".join(tensors), "key": key_text, "names": names}
        self._blocks += _BLOCK.format(count=len(signature), block=block, **texts)
        exec(
            compile(_FUNCTION.format(blocks=self._blocks, dual_level=compat.DUAL_LEVEL), "<fusetune shortcut>", "exec"),
            self._scope,
        )
        self.call = self._scope["shortcut"]


known: dict[Kernel, Shortcut] = {}


@tables.on_change.append
def _forget() -> None:
    global known
    known = {}  # a new dict: a call that began under the old table stores its choice in the old one
