"""Gathers a tensor-parallel gradient and its Kronecker factors."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from fusetune_core.errors import InputError
from fusetune_kernels.ops.kronecker.api import two_factors

_ALIGN = 16  # bytes, so that each part of the message can be viewed as any dtype


@torch.no_grad()
def all_gather_grad_and_kronecker_factors_tp(
    kronecker_factor_list: Sequence[torch.Tensor],
    grad: torch.Tensor,
    partition_dim: int,
    tp_group: "dist.ProcessGroup | None",
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The whole `(G, [L, R])`, bit for bit, from one all-gather. The three may have any dtypes.

    `grad` is this rank's part along `partition_dim`, and each factor its part along axis 0. Parts are those of
    `torch.chunk`, so the last ones may be short or empty.
    """
    left, right = two_factors(kronecker_factor_list, grad)
    if partition_dim not in (0, 1, -1, -2):
        raise InputError(f"partition_dim must be 0 or 1, not {partition_dim!r}")
    parts = {"grad": grad, "kronecker_factor_list[0]": left, "kronecker_factor_list[1]": right}
    for name, part in parts.items():
        if part.dim() != 2:
            raise InputError(f"{name} must be a matrix, not {tuple(part.shape)}")
        if part.device != grad.device:
            raise InputError(f"{name} is on {part.device} but grad is on {grad.device}")
    rows, columns = left.shape[1], right.shape[1]
    wholes = [grad.new_empty(rows, columns), left.new_empty(rows, rows), right.new_empty(columns, columns)]
    ranks, rank = dist.get_world_size(tp_group), dist.get_rank(tp_group)
    shares = [_shares(whole, axis, ranks) for whole, axis in zip(wholes, (partition_dim, 0, 0), strict=True)]
    for (name, part), share, whole in zip(parts.items(), shares, wholes, strict=True):
        if part.shape != share[rank].shape:
            raise InputError(
                f"{name} is {tuple(part.shape)}, but rank {rank} of {ranks} holds {tuple(share[rank].shape)} "
                f"of a whole of {tuple(whole.shape)}"
            )

    lengths = [-(-share[0].nbytes // _ALIGN) * _ALIGN for share in shares]
    message = grad.new_zeros(sum(lengths), dtype=torch.uint8)
    for slot, part in zip(message.split(lengths), parts.values(), strict=True):
        _view(slot, part).copy_(part)
    received = message.new_empty(ranks, len(message))
    dist.all_gather(list(received), message, group=tp_group)
    for sender, sent in enumerate(received):
        for slot, share in zip(sent.split(lengths), shares, strict=True):
            share[sender].copy_(_view(slot, share[sender]))
    return wholes[0], wholes[1:]


def _shares(whole: torch.Tensor, axis: int, ranks: int) -> tuple[torch.Tensor, ...]:
    step = -(-whole.shape[axis] // ranks)
    return whole.tensor_split([step * rank for rank in range(1, ranks)], axis)


def _view(slot: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return slot[: like.nbytes].view(like.dtype).view(like.shape)
