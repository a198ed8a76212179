"""Attention on DTensors: moves the inputs to where the rule puts them, and runs the tuned kernel on each shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fusetune_core.errors import InputError
from fusetune_kernels.backends.layouts import dense_strides
from fusetune_kernels.ops.attention.arguments import Options, Sizes, validate
from fusetune_kernels.sharding.attention_rule import AxisMap, infer_forward, mesh_axes, shards

Tensor = torch.Tensor


def _mapping(t: DTensor) -> AxisMap:
    """Partial sums and strided shards count as not split, so they are redistributed."""
    splits = [each.dim % t.dim() if type(each) is Shard else None for each in t.placements]
    return tuple(tuple(axis for axis, split in enumerate(splits) if split == dim) for dim in range(t.dim()))


def _placements(mapping: AxisMap, count: int) -> tuple[Placement, ...]:
    splits = {axis: dim for dim, entry in enumerate(mapping) for axis in mesh_axes(entry)}
    return tuple(Shard(splits[axis]) if axis in splits else Replicate() for axis in range(count))


def _own_part(size: int, axes: tuple[int, ...], mesh: Any) -> tuple[int, int]:
    place = 0
    for axis in axes:
        place = place * mesh.size(axis) + mesh.get_local_rank(axis)
    return shards(size, [mesh.size(axis) for axis in axes])[place]


def _select(t: Tensor, wanted: list[int]) -> Tensor:
    """The heads of k or v for these query heads: a view if they still form equal groups, else one head for each."""
    first, count = (wanted[0], wanted[-1] + 1 - wanted[0]) if wanted else (0, 0)
    if wanted == [first + i * count // len(wanted) for i in range(len(wanted))] and len(wanted) % max(count, 1) == 0:
        return t[:, :, first : first + count]
    return torch.cat([t[:, :, head : head + 1] for head in wanted], 2)


def sharded_attention(
    attend: Callable[..., tuple[Tensor, Tensor]],
    q: Any,
    k: Any,
    v: Any,
    q_ends: Any,
    k_ends: Any,
    key_mask: Any,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """`attend` takes the same arguments as plain tensors."""
    if not (isinstance(q, DTensor) and isinstance(k, DTensor) and isinstance(v, DTensor)):
        kinds = ", ".join(type(t).__name__ for t in (q, k, v))
        raise InputError(f"q, k and v must all be DTensors if one is, but they are {kinds}")
    mesh = q.device_mesh
    if not mesh == k.device_mesh == v.device_mesh:
        raise InputError(f"q, k and v must be on one mesh, not {mesh}, {k.device_mesh} and {v.device_mesh}")
    if isinstance(key_mask, DTensor) and key_mask.device_mesh != mesh:
        raise InputError(f"key_padding_mask must be on q's mesh, {mesh}, not {key_mask.device_mesh}")
    validate(q, k, v, q_ends, k_ends, key_mask, options)
    g, given = Sizes.of(q, v), [_mapping(t) for t in (q, k, v)]
    if q_ends is not None:  # the batch of 1 is not one of sequences
        given = [(-1, *mapping[1:]) for mapping in given]
        q_ends, k_ends = (ends.full_tensor() if isinstance(ends, DTensor) else ends for ends in (q_ends, k_ends))
    rule = infer_forward(*given, mesh=mesh.shape, heads=g.heads, kv_heads=g.kv_heads)
    own, shared = _placements(rule.q, mesh.ndim), _placements(rule.k, mesh.ndim)
    # Where ranks read the same k and v for different queries, each holds a part of their gradient.
    summed = tuple(theirs if ours == theirs else Partial() for ours, theirs in zip(own, shared, strict=True))

    def local(t: DTensor, placements: tuple[Placement, ...], gradient: tuple[Placement, ...]) -> Tensor:
        moved = t if tuple(t.placements) == placements else t.redistribute(mesh, placements)
        return moved.to_local(grad_placements=gradient)

    def whole(t: Tensor, mapping: AxisMap, shape: tuple[int, ...]) -> Tensor:
        stride = dense_strides(shape, range(len(shape)))
        return DTensor.from_local(t, mesh, _placements(mapping, mesh.ndim), shape=torch.Size(shape), stride=stride)

    queries, keys, values = local(q, own, own), local(k, shared, summed), local(v, shared, summed)
    if own != shared:
        first, _ = _own_part(g.kv_heads, mesh_axes(rule.k[2]), mesh)
        wanted = [head // g.group - first for head in range(*_own_part(g.heads, mesh_axes(rule.q[2]), mesh))]
        keys, values = _select(keys, wanted), _select(values, wanted)
    if isinstance(key_mask, DTensor):
        by_batch = _placements(rule.q[:1], mesh.ndim)
        key_mask = local(key_mask, by_batch, by_batch)
    elif key_mask is not None:  # every rank holds all of it
        start, end = _own_part(g.batch, mesh_axes(rule.q[0]), mesh)
        key_mask = key_mask[start:end]
    out, lse = attend(queries, keys, values, q_ends, k_ends, key_mask, options)
    return whole(out, rule.out, g.out_shape), whole(lse, rule.lse, g.lse_shape)
