"""The CPU kernel's quicker rounding gives eager PyTorch's bits, inside its range and past it."""

import pytest
import torch

import fusetune_kernels as fk

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
DIM = 64


def require_same_bits(t, cos, sin, interleaved=False):
    t = t.requires_grad_()
    if interleaved:
        turned = torch.stack((-t[..., 1::2], t[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-t[..., DIM // 2 :], t[..., : DIM // 2]), -1)
    with fk.trace() as calls:
        actual = fk.fused_apply_rotary_pos_emb_cached(t, cos, sin, interleaved=interleaved)
    assert calls[0].config.implementation == "numba"
    expected = t * cos + turned * sin
    assert torch.equal(actual.isnan(), expected.isnan())
    ours, theirs = (each.detach().masked_fill(each.isnan(), 0).view(torch.int16) for each in (actual, expected))
    assert torch.equal(ours, theirs)


def tables(count, dtype, spread):
    """One of each cosine and sine is near 1, and the other is up to 2**spread times smaller."""
    near = (torch.rand(count, 1, 1, DIM) * 1.9 + 0.1) * torch.randn(count, 1, 1, DIM).sign()
    small = torch.randn(near.shape).clamp(-2, 2) * 2.0 ** -torch.randint(spread + 1, near.shape)
    first = torch.rand(near.shape) < 0.5
    return torch.where(first, near, small).to(dtype), torch.where(first, small, near).to(dtype)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("spread", [0, 24, 140])
def test_every_value_among_its_neighbours(dtype, interleaved, spread):
    """Each head is at its own position, so one that is out of range sends no other the plain way."""
    torch.manual_seed(spread)
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).repeat(16)
    jitter = torch.arange(len(values)) % 2**15 + 600 * torch.rand(len(values))
    t = values[jitter.argsort()].view(-1, 1, 1, DIM)
    require_same_bits(t, *tables(len(t), dtype, spread), interleaved)


def test_sums_just_under_a_power_of_two_and_ties(dtype):
    torch.manual_seed(0)
    t = (torch.randint(-4, 5, (4096, 1, 2, DIM)) * torch.finfo(dtype).eps / 2 + 1).to(dtype)
    require_same_bits(t, torch.ones(4096, 1, 1, DIM, dtype=dtype), tables(4096, dtype, 24)[1])


@pytest.mark.parametrize("odd", [0.0, -0.0, 1e-40, 6e-8, 6e4, 3e38, torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["t", "tables"])
def test_values_past_the_range_in_a_later_head(dtype, where, odd):
    torch.manual_seed(0)
    t, (cos, sin) = torch.randn(8, 2, 4, DIM).to(dtype), tables(8, dtype, 2)
    for each in (t[:, :, 2],) if where == "t" else (cos[1::2], sin[1::2]):
        each[..., 5 :: DIM // 2] = torch.tensor(odd).to(dtype)
    require_same_bits(t, cos, sin)
    require_same_bits(t.detach().permute(1, 2, 0, 3).contiguous().permute(2, 0, 1, 3), cos, sin)
