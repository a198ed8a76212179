"""Watches a call through PyTorch's dispatcher: what it allocates, and whether it stays inside that."""

import weakref
from typing import Any

import torch

from fusetune.measure.check.tensors import FENCE, POISON, Guarded, storages, view_like
from fusetune_kernels._torch_compat import dispatch_mode_class

_aten = torch.ops.aten
_EMPTY = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.empty_permuted}
_EMPTY |= {_aten.new_empty, _aten.new_empty_strided}
_FILLED = {_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.full, _aten.full_like, _aten.new_full}


class Allocations(dispatch_mode_class()):  # type: ignore[misc]
    """Counts the bytes of live tensors that operators returned. An operator's private scratch is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0
        self._live: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._replace(func, func(*args, **(kwargs or {})))
        given = storages((args, kwargs))
        for key, tensor in storages(result).items():
            if key not in given and key not in self._live:
                storage = tensor.untyped_storage()
                self._live.add(key)
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, key, storage.nbytes())
        self.peak = max(self.peak, self._held)
        return result

    def _replace(self, func: Any, result: Any) -> Any:
        return result

    def _release(self, key: int, size: int) -> None:
        self._live.discard(key)
        self._held -= size


class GuardedAllocations(Allocations):
    """Also puts each new tensor between guard bands, and fills the uninitialised ones with NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.guards: dict[int, Guarded] = {}
        self._retired: list[Guarded] = []
        self._breach: str | None = None

    def _replace(self, func: Any, result: Any) -> Any:
        packet = func.overloadpacket
        if (packet not in _EMPTY and packet not in _FILLED) or "out" in func.__name__:
            return result
        if result.is_meta or result.numel() == 0 or result.is_pinned():  # an empty one may be resized by `out=`
            return result
        self._inspect_retired()
        guard = Guarded(result.untyped_storage().nbytes(), result.device, FENCE)
        guard.inside.fill_(POISON)
        guarded = view_like(result, guard.storage())
        self.guards.update(dict.fromkeys(storages(guarded), guard))
        return guarded.copy_(result) if packet in _FILLED else guarded

    def _release(self, key: int, size: int) -> None:
        super()._release(key, size)
        if key in self.guards:
            self._retired.append(self.guards.pop(key))

    def _inspect_retired(self) -> None:
        while self._retired:
            self._breach = self._retired.pop().breach() or self._breach

    def breach(self) -> str | None:
        """Where the call wrote outside a tensor that it had allocated, if it did."""
        self._inspect_retired()
        return self._breach or next(filter(None, (guard.breach() for guard in list(self.guards.values()))), None)
