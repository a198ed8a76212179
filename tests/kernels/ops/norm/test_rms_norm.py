"""What only RMSNorm has: three ways to round, and a residual."""

import pytest
import torch
from torch.testing import assert_close

from fusetune_kernels.ops.norm.api import FusedRMSNorm, fused_rms_norm_fn
from support.norms import agree, rms_formula, with_gradients

HALVES = [torch.bfloat16, torch.float16]


def equal_share(a, b):
    return (a == b).float().mean().item()


@pytest.mark.parametrize("fp32_weight", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rounding", ["once", "llama", "gemma"])
def test_each_rounding_is_exact_on_nearly_all_outputs(under, rounding, dtype, fp32_weight):
    x = torch.randn(24, 250, dtype=dtype, device=under.device)
    weight = torch.randn(250, dtype=torch.float32 if fp32_weight else dtype, device=under.device)
    grad = torch.randn_like(x)
    ours = with_gradients(lambda x, w: fused_rms_norm_fn(x, w, rounding=rounding), [x, weight], [grad])
    theirs = with_gradients(lambda x, w: rms_formula(x, w, rounding=rounding), [x, weight], [grad])
    assert ours[0].dtype == (torch.float32 if fp32_weight and rounding == "llama" else dtype)
    assert equal_share(ours[0], theirs[0]) > 0.995
    other = rms_formula(x, weight, rounding="llama" if rounding == "once" else "once")
    assert equal_share(ours[0], other) < 0.8
    for mine, models in zip(ours[1:], theirs[1:], strict=True):  # eager autograd rounds each step of Llama's form
        assert mine.dtype == models.dtype
        assert (mine - models).float().norm() < torch.finfo(dtype).eps * models.float().norm()


def test_llamas_weight_gradient_uses_the_rounded_value(under):
    x, weight = torch.randn(4, 500, device=under.device).bfloat16(), torch.randn(500, device=under.device)
    grads = [torch.randn(4, 500, device=under.device)]
    ours = with_gradients(lambda x, w: fused_rms_norm_fn(x, w, rounding="llama"), [x, weight], grads)
    theirs = with_gradients(lambda x, w: rms_formula(x, w, rounding="llama"), [x, weight], grads)
    assert torch.isclose(ours[2], theirs[2], atol=1e-5).float().mean() > 0.99
    assert_close(ours[1], with_gradients(rms_formula, [x.float(), weight], grads)[1].bfloat16())
    grads[0].view(torch.int32)[1, 2] = 0x7FFFFFFF
    dx = with_gradients(lambda x, w: fused_rms_norm_fn(x, w, rounding="llama"), [x, weight], grads)[1]
    assert dx.isnan().all(1).tolist() == [False, True, False, False]


def test_gemmas_module_starts_as_the_identity_scale():
    x = torch.randn(3, 8)
    assert_close(FusedRMSNorm(8, rounding="gemma")(x), rms_formula(x, None))


def with_residual(x, weight, residual):
    return fused_rms_norm_fn(x, weight, residual=residual)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_residual(under, dtype):
    width = 150

    def new(*shape):
        return torch.randn(shape, dtype=dtype, device=under.device)

    def exact(x, weight, residual):
        total = x + residual
        total = total + (total.to(dtype) - total).detach()  # the sum is rounded before it is normalised
        return rms_formula(total, weight), total

    x, weight, grad = new(3, 2, width), new(width), new(3, 2, width)
    for residual, sum_grad in ((new(3, 2, width), new(3, 2, width)), (new(width, 2, 3).permute(2, 1, 0), new())):
        with under.using({"block": 128} if under.role == "triton" and sum_grad.dim() == 0 else {}):
            results = agree(with_residual, exact, x, weight, residual, grads=[grad, sum_grad.expand(x.shape)])
        assert torch.equal(results[1], x + residual)
        assert_close(results[0], fused_rms_norm_fn(x + residual, weight))


@pytest.mark.parametrize("used", [0, 1])
def test_a_loss_on_one_of_the_two_results(under, used):
    x, residual = torch.randn(2, 3, 16, device=under.device)
    weight, results = torch.randn(16, device=under.device), []
    for function in (with_residual, lambda x, w, r: (rms_formula(x + r, w), x + r)):
        leaves = [each.clone().requires_grad_() for each in (x, weight, residual)]
        function(*leaves)[used].sin().sum().backward()
        results.append([each.grad for each in leaves])
    assert_close(*results)


def test_a_wider_residual_promotes_the_sum(under):
    x, residual = torch.randn(3, 16, device=under.device).bfloat16(), torch.randn(3, 16, device=under.device)
    assert_close(fused_rms_norm_fn(x, None, residual=residual), (rms_formula(x + residual, None), x + residual))


def test_second_derivative_through_the_sum():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5), (5,), (2, 5))]
    assert torch.autograd.gradgradcheck(with_residual, inputs)
