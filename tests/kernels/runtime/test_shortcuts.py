"""A repeated call skips routing and lookup. Whatever differs from the first call must still be noticed."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fusetune_kernels as fk
from fusetune_kernels import _torch_compat
from fusetune_kernels.runtime import dispatch

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT, BIAS, FREQS, KEYS, VALUES = (
    torch.randn(shape, generator=GENERATOR) for shape in ((8,), (8,), (8, 1, 1, 8), (8, 5, 8, 8), (8, 5, 8, 8))
)


def plain_attention(x):
    return functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (x, KEYS, VALUES))).transpose(1, 2)


CALLS = {
    "rms_norm": (lambda x: fk.fused_rms_norm_fn(x, WEIGHT), lambda x: functional.rms_norm(x, (8,), WEIGHT, 1e-6)),
    "layer_norm": (
        lambda x: fk.fused_layer_norm(x, 8, WEIGHT, BIAS),
        lambda x: functional.layer_norm(x, (8,), WEIGHT, BIAS),
    ),
    "rope": (
        lambda x: fk.fused_apply_rotary_pos_emb(x, FREQS),
        lambda x: x * FREQS.cos() + torch.cat((-x[..., 4:], x[..., :4]), -1) * FREQS.sin(),
    ),
    "attention": (lambda x: fk.flash_attention(x, KEYS, VALUES), plain_attention),
}


@pytest.fixture(params=CALLS)
def met(request):
    """Our function, PyTorch's, and an input that ours has already met."""
    ours, theirs = CALLS[request.param]
    x = torch.randn(8, 8, 8, 8)
    ours(x)
    return ours, theirs, x


def test_a_repeated_call_needs_no_lookup_and_is_still_traced(met, monkeypatch):
    ours, theirs, x = met
    monkeypatch.setattr(dispatch, "key_of", None)
    with fk.trace() as calls:
        assert_close(ours(x + 1), theirs(x + 1))
    assert [call.source for call in calls] == ["default"]


def test_other_strides_with_the_same_sizes(met):
    ours, theirs, x = met
    for _ in range(2):
        for other in (x.transpose(0, 1), x.transpose(2, 3), x[:1].expand_as(x), x):
            assert_close(ours(other), theirs(other))


def test_a_gradient_is_needed_only_sometimes(met):
    ours, theirs, x = met
    x, grad = x.requires_grad_(), torch.randn_like(x)
    for _ in range(2):
        with torch.no_grad():
            assert not ours(x).requires_grad
        assert_close(torch.autograd.grad(ours(x), x, grad), torch.autograd.grad(theirs(x), x, grad))
    (first,) = torch.autograd.grad(ours(x).square().sum(), x, create_graph=True)
    assert first.requires_grad


def test_transforms_see_through_it(met):
    ours, _, x = met
    assert_close(torch.vmap(ours)(x[None])[0], ours(x))
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(ours(forward_ad.make_dual(x, x))).tangent is not None


@pytest.mark.filterwarnings("ignore")
def test_tracers_see_the_operator(met):
    ours, theirs, x = met
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.namespace)
            return func(*args, **(kwargs or {}))

    with Watch():
        ours(x)
    assert "fusetune" in seen
    assert_close(torch.jit.trace(ours, x, check_trace=False)(x + 1), theirs(x + 1))
    assert_close(torch.compile(ours, backend="eager", fullgraph=True)(x + 1), theirs(x + 1))


def test_make_fx_records_a_call_that_was_met(met):
    ours, theirs, x = met
    assert_close(make_fx(lambda x: ours(x))(x)(x + 1), theirs(x + 1))


def test_a_change_of_threads_is_another_device(met):
    ours, _, x = met
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        with fk.trace() as calls:
            ours(x)
    finally:
        torch.set_num_threads(threads)
    assert calls[0].device.units == threads + 1


def test_absent_and_repeated_arguments_are_told_apart():
    x = torch.randn(4, 8)
    for _ in range(2):
        for weight, bias in ((WEIGHT, None), (None, WEIGHT), (WEIGHT, WEIGHT), (WEIGHT, BIAS), (None, None)):
            assert_close(fk.fused_layer_norm(x, 8, weight, bias), functional.layer_norm(x, (8,), weight, bias))


def test_it_works_on_a_torch_without_the_guards(met, monkeypatch):
    ours, theirs, x = met
    monkeypatch.setattr(_torch_compat, "TensorGuards", None)
    fk.load_configs(None)
    assert_close([ours(x), ours(x)], [theirs(x)] * 2)
