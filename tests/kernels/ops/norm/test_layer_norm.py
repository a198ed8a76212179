"""What only LayerNorm has: a mean, which must not cost the variance its digits."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fusetune_kernels.ops.norm.api import fused_layer_norm


@pytest.mark.parametrize("offset", [0, 10_000])
def test_three_numbers(under, offset):
    x = torch.tensor([10.0, 11.0, 12.0], device=under.device) + offset
    assert fused_layer_norm(x, 3).tolist() == pytest.approx(
        [-1.2247, 0, 1.2247], abs=1e-3 if under.role == "torch" else 1e-4
    )


@pytest.mark.parametrize("width", [100, 4096, 20000])
@pytest.mark.parametrize("offset", [0.4, 3, 100, 10_000])
def test_a_large_mean_costs_only_its_own_rounding(under, offset, width):
    x = torch.randn(3, width, device=under.device) + offset
    x[1, 0] += 300  # an outlier where a kernel might look for its first guess at the mean
    expected = F.layer_norm(x.double(), (width,)).float()
    assert_close(fused_layer_norm(x, width), expected, rtol=2e-6 + offset * 1e-8, atol=2e-6 + offset * 3e-7)


@pytest.mark.parametrize("value", [0.0, 3.0, -1024.0])
def test_a_constant_row_gives_the_bias(under, value):
    weight, bias = torch.randn(2, 100, device=under.device)
    assert_close(
        fused_layer_norm(torch.full((2, 100), value, device=under.device), 100, weight, bias), bias.expand(2, 100)
    )
