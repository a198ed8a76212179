"""Exact copies of a kernel's arguments, guard bands, and comparison bit for bit."""

from collections.abc import Callable
from typing import Any

import torch

from fusetune_kernels._torch_compat import pytree, storage_id

Tensor = torch.Tensor
Args = tuple[Any, ...]

GUARD = 64 << 10  # bytes on each side; a whole number of pages, so alignment is the allocator's own
POISON = 0xFF  # NaN in every floating dtype
FENCE = 0xA5  # around what may be written: a stray write of a NaN, or an update of one, would not show on POISON


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, change, tree)


def storages(tree: Any) -> dict[int, Tensor]:
    """One tensor for each distinct storage."""
    return {storage_id(tensor): tensor for tensor in tensors_in(tree)}


def total_bytes(tree: Any) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in storages(tree).values())


def raw(tensor: Tensor) -> Tensor:
    """All the bytes of a tensor's storage, gaps included."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view_like(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class Guarded:
    """A storage between two bands of known bytes."""

    def __init__(self, size: int, device: torch.device, band: int) -> None:
        self._buffer = torch.empty(size + 2 * GUARD, dtype=torch.uint8, device=device)
        self._band = band
        self._buffer[:GUARD] = band
        self._buffer[-GUARD:] = band
        self.inside = self._buffer[GUARD:-GUARD]

    def storage(self) -> torch.UntypedStorage:
        """A storage of its own, so that offsets and sizes are those of an ordinary tensor."""
        return self._buffer.untyped_storage()[GUARD : GUARD + len(self.inside)]

    def breach(self) -> str | None:
        """Where the bands were written to, if they were."""
        for side, band in (("after the end", self._buffer[-GUARD:]), ("before the start", self._buffer[:GUARD])):
            if changed := int(torch.count_nonzero(band != self._band)):
                return f"{changed:,} bytes {side}"
        return None


class Copy:
    """Arguments in new memory, with the same strides, offsets, gaps and shared storages."""

    def __init__(self, original: Args, mutates: tuple[int, ...], guarded: bool = False) -> None:
        writable = storages([original[position] for position in mutates])
        self.guards: list[tuple[int, Guarded]] = []  # with the argument's position
        self._writable: list[tuple[Tensor, Tensor]] = []
        self._readable: list[tuple[int, Tensor, Tensor]] = []
        made: dict[int, torch.UntypedStorage] = {}
        for position, argument in enumerate(original):
            for key, tensor in storages(argument).items():
                if key in made:
                    continue
                source = raw(tensor)
                if guarded and len(source):
                    guard = Guarded(len(source), source.device, FENCE if key in writable else POISON)
                    self.guards.append((position, guard))
                    target, made[key] = guard.inside.copy_(source), guard.storage()
                else:
                    target = source.clone()
                    made[key] = target.untyped_storage()
                if key in writable:
                    self._writable.append((target, source))
                else:
                    self._readable.append((position, target, source))
        self.args: Args = map_tensors(
            lambda tensor: view_like(tensor, made[storage_id(tensor)]).requires_grad_(tensor.requires_grad), original
        )

    def refresh(self) -> None:
        """Undoes the updates of an in-place kernel."""
        for target, source in self._writable:
            target.copy_(source)

    def changed(self) -> int | None:
        """The position of an argument that is no longer as it was, and should be."""
        return next((position for position, ours, source in self._readable if not same_bits(ours, source)), None)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike `torch.equal`, NaN equals itself. Dense tensors are read eight bytes at a time."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.numel() == 0:
        return True
    order = sorted(range(a.dim()), key=a.stride, reverse=True)
    a, b = (each.detach().permute(order).contiguous() for each in (a, b))
    a, b = (each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in (a, b))
    whole = 0 if a.storage_offset() % 8 or b.storage_offset() % 8 else len(a) // 8 * 8
    if whole and not torch.equal(a[:whole].view(torch.int64), b[:whole].view(torch.int64)):
        return False
    return torch.equal(a[whole:], b[whole:])
