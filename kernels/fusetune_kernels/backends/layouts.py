"""Memory layouts as orders of axes, outermost first."""

from collections.abc import Mapping, Sequence

import torch

Order = tuple[int, ...]


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def name_layout(shape: Sequence[int], strides: Sequence[int], orders: Mapping[str, Order]) -> str:
    """The first of `orders` that the strides follow, gaps allowed; else "expanded" (all zero) or "strided"."""
    for name, order in orders.items():
        steps = [strides[axis] for axis in order if shape[axis] > 1]
        if not steps or (steps[-1] == 1 and steps == sorted(steps, reverse=True)):
            return name
    return "strided" if any(stride for size, stride in zip(shape, strides, strict=True) if size > 1) else "expanded"


def random_tensor(
    shape: Sequence[int], layout: str, orders: Mapping[str, Order], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Signed random values in a layout that `name_layout` names."""
    if layout == "expanded":
        return torch.randn((), dtype=dtype, device=device).expand(*shape)
    if layout == "strided":
        return torch.randn((*shape[:-1], 2 * shape[-1]), dtype=dtype, device=device)[..., ::2]
    order = orders[layout]
    stored = torch.randn([shape[axis] for axis in order], dtype=dtype, device=device)
    return stored.permute([order.index(axis) for axis in range(len(shape))])


def simplest_layout(shape: Sequence[int], layout: str, orders: Mapping[str, Order]) -> str:
    """The name that a real tensor gets: axes of size 1 make some layouts the same memory."""
    return name_layout(shape, dense_strides(shape, orders[layout]), orders) if layout in orders else layout


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]], axes: Sequence[int]) -> list[tuple[int, ...]]:
    """`(size, *each tensor's stride)` for these axes, outermost first, merged where every tensor allows it."""
    merged: list[tuple[int, ...]] = []
    for axis in axes:
        size, steps = shape[axis], [each[axis] for each in strides]
        if size == 1:
            continue
        if merged and all(outer == size * step for outer, step in zip(merged[-1][1:], steps, strict=True)):
            size *= merged.pop()[0]
        merged.append((size, *steps))
    return merged
