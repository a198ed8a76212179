"""What both norms must do, under every implementation."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fusetune_core.errors import InputError
from fusetune_kernels import trace
from fusetune_kernels.ops.norm.api import FusedLayerNorm, FusedRMSNorm, fused_layer_norm, fused_rms_norm_fn
from support.implementations import Under
from support.norms import agree, rms_formula, with_gradients
from support.targets import sample_space

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclass
class Norm:
    """Either norm as a function of (x, *parameters)."""

    name: str

    def parameters(self, x, axes=1, dtype=None):
        count = 1 if self.name == "rms_norm" else 2
        return [torch.randn(x.shape[-axes:], dtype=dtype or x.dtype, device=x.device) for _ in range(count)]

    def ours(self, x, *parameters):
        if self.name == "rms_norm":
            return fused_rms_norm_fn(x, *parameters)
        return fused_layer_norm(x, self._shape(x, parameters), *parameters)

    def exact(self, x, *parameters):
        if self.name == "rms_norm":
            return rms_formula(x, *parameters)
        return F.layer_norm(x, self._shape(x, parameters), *parameters)

    def check(self, x, *parameters, grad=None):
        grads = None if grad is None else [grad]
        return agree(self.ours, self.exact, x, *(parameters or self.parameters(x)), grads=grads)

    @staticmethod
    def _shape(x, parameters):
        return next((each.shape for each in parameters if each is not None), x.shape[-1:])


@pytest.fixture(params=["rms_norm", "layer_norm"])
def norm(request):
    return Norm(request.param)


def stored_swapped(t, axes):
    return t if axes is None else t.transpose(*axes).contiguous().transpose(*axes)


def check_matrix(norm, device, dtype, shape, swap):
    x = stored_swapped(torch.randn(shape, dtype=dtype, device=device), swap)
    for weights in dict.fromkeys((dtype, torch.float32)):
        results = norm.check(x, *norm.parameters(x, dtype=weights))
        assert results[0].stride() == (shape[1] * shape[2], shape[2], 1)


@pytest.mark.parametrize("swap", [None, (0, 1), (1, 2), (0, 2)])
@pytest.mark.parametrize("dtype", DTYPES)
class TestMatrix:
    def test_small(self, under, norm, dtype, swap):
        check_matrix(norm, under.device, dtype, (3, 2, 72) if under.interpreted else (43, 9, 792), swap)

    @pytest.mark.full
    @pytest.mark.parametrize("hidden", [768, 4096, 8192])
    def test_full(self, under, norm, dtype, swap, hidden):
        if under.interpreted:
            pytest.skip("the interpreter would take hours")
        check_matrix(norm, under.device, dtype, (2048, 2, hidden), swap)


@pytest.mark.parametrize("width", [1, 7, 16, 33, 63, 4099, 262144])
def test_any_width(under, norm, width):
    x = torch.randn(2 if width > 5000 else 3, width, device=under.device)
    grad = torch.randn_like(x).bfloat16()
    if width == 1:  # the input's gradient is then a rounding error, times up to 1 / sqrt(eps)
        x, grad = x.sign() + x, grad / 64
    with under.using({"block": 32768} if under.interpreted and width > 20000 else {}):
        norm.check(x.bfloat16(), grad=grad)
        if width > 1 and not (under.interpreted and width > 100):
            norm.check(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_missing_and_mixed_parameters(under, norm, dtype):
    x = torch.randn(5, 40, dtype=dtype, device=under.device)
    other = norm.parameters(x, dtype=torch.float16 if dtype == torch.bfloat16 else torch.bfloat16)
    cases = [[None] * len(other), other]
    if norm.name == "layer_norm":
        same = norm.parameters(x)
        cases += [[same[0], None], [None, same[1]], [same[0].float(), other[1]]]
    for parameters in cases:
        norm.check(x, *parameters)


def test_fp64_runs_in_pytorch(norm):
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    inputs = (x, *(each.requires_grad_() for each in norm.parameters(x)))
    with trace() as calls:
        assert torch.autograd.gradcheck(norm.ours, inputs)
    assert {call.config.implementation for call in calls} == {"torch"}
    assert torch.autograd.gradgradcheck(norm.ours, inputs)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_several_normalised_axes(under, norm, axes):
    x = torch.randn(4, 5, 10, device=under.device)
    for each in (x, stored_swapped(x, (1, 2))):
        norm.check(each, *(stored_swapped(p, (0, -1)) for p in norm.parameters(x, axes)))


STRIDED = {
    "slice of a fused qkv": lambda new: new(6, 64)[:, :32].view(6, 4, 8),
    "storage offset": lambda new: new(1 + 6 * 48)[1:].view(6, 48),
    "every second column": lambda new: new(6, 96)[:, ::2],
    "three row strides": lambda new: new(3, 4, 5, 32)[:, :3, 1:4].transpose(0, 2),
    "four row strides": lambda new: new(3, 3, 3, 3, 16)[:2, :2, :2, :2],
    "channels first": lambda new: new(2, 24, 3, 6).permute(0, 2, 3, 1),
    "one row repeated": lambda new: new(40).expand(5, 40),
    "one axis": lambda new: new(40),
}


@pytest.mark.parametrize("make", STRIDED.values(), ids=STRIDED)
def test_any_strides_on_the_input_and_the_gradient(under, norm, make):
    x, grad = (make(lambda *shape: torch.randn(shape, device=under.device).bfloat16()) for _ in range(2))
    weights = [torch.randn(2 * x.shape[-1], device=x.device).bfloat16()[1::2] for _ in norm.parameters(x)]
    norm.check(x, *weights)
    norm.check(x.contiguous(), grad=grad)


@pytest.mark.parametrize("shape", [(), (70, 1)])
def test_an_expanded_gradient(under, norm, shape):
    x = torch.randn(70, 48, device=under.device)
    norm.check(x, grad=torch.randn(shape, device=under.device).expand(70, 48))


@pytest.mark.parametrize("layout", ["none", "0-2"])
def test_any_config_is_right_on_another_shape(under, norm, layout):
    x = torch.randn((5, 2, 300) if under.interpreted else (75, 2, 300), device=under.device).bfloat16()
    x, name = stored_swapped(x, (0, 2) if layout == "0-2" else None), {"cpu": "numba"}.get(under.role, under.role)
    point = {"pass": "backward", "seq_len": 512, "hidden_size": 256, "transpose": layout}
    for params in sample_space(norm.name, point, under.hardware, name, 4 if under.role == "triton" else 1000):
        with under.using(params | ({"programs": 3} if under.interpreted else {})):
            norm.check(x)


def test_cpu_weight_gradients_do_not_depend_on_the_threads(norm):
    x, grad, threads, results = torch.randn(3000, 256), torch.randn(3000, 256), torch.get_num_threads(), []
    parameters = norm.parameters(x)
    try:
        for count in (1, 2, 3, 3):
            torch.set_num_threads(count)
            with Under("cpu").using({"threads": 4, "parts": 4}):
                results.append(with_gradients(norm.ours, [x, *parameters], [grad]))
                norm.check(torch.randn(8, 70000))  # so wide that the threads' memory is not on their stacks
    finally:
        torch.set_num_threads(threads)
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


def test_only_the_gradients_that_are_needed(under, norm):
    x = torch.randn(5, 48, device=under.device)
    tensors, grad = [x, *norm.parameters(x)], torch.randn_like(x)
    _, *expected = with_gradients(norm.exact, tensors, [grad])
    for at, wanted in enumerate(expected):
        leaves = [each.clone().requires_grad_(i == at) for i, each in enumerate(tensors)]
        with trace() as calls:
            norm.ours(*leaves).backward(grad)
        assert_close(leaves[at].grad, wanted)
        assert calls[-1].problem["frozen"] is (at == 0)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (3, 0)])
def test_empty(under, norm, shape):
    x = torch.randn(shape, device=under.device)
    out, dx, *rest = with_gradients(norm.ours, [x, *norm.parameters(x)], [x])
    assert out.shape == dx.shape == shape
    assert all(torch.equal(each, x.new_zeros(shape[-1])) for each in rest)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_stays_in_its_row_or_column(under, norm, dtype):
    x = torch.randn(4, 40, dtype=dtype, device=under.device)
    weight, *bias = norm.parameters(x, dtype=torch.float32)
    x[1, 3], weight.view(torch.int32)[5] = float("nan"), 0x7FFFFFFF  # a payload that rounding would carry out of
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[1] = expected[:, 5] = True
    assert torch.equal(norm.ours(x, weight, *bias).isnan(), expected)


def test_offsets_past_two_to_the_31(under, norm):
    storage = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=under.device)  # only three of its pages are touched
    for shape, strides in (((3, 16), (2**30, 1)), ((16, 3), (1, 2**30))):
        x = storage.as_strided(shape, strides).copy_(torch.randn(shape))
        norm.check(x, grad=x)


def test_second_derivative(under, norm):
    x = torch.randn(3, 16, device=under.device)
    tensors, results = [each.requires_grad_() for each in (x, *norm.parameters(x))], []
    for function in (norm.ours, norm.exact):
        first = torch.autograd.grad(function(*tensors).sin().sum(), tensors, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in first), tensors))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", DTYPES)
def test_inference_mode_and_autocast_give_torchs_dtype(under, norm, dtype):
    with torch.inference_mode(), torch.autocast(under.device.type, torch.bfloat16):
        x = torch.randn(3, 32, dtype=dtype, device=under.device)
        parameters = norm.parameters(x, dtype=torch.float32)
        eps = 1e-6 if norm.name == "rms_norm" else 1e-5
        assert_close(norm.ours(x, *parameters), getattr(F, norm.name)(x, (32,), *parameters, eps=eps))


def test_the_output_may_be_changed_in_place(under, norm):
    x = torch.randn(3, 32, device=under.device)
    agree(lambda *a: norm.ours(*a).mul_(2), lambda *a: norm.exact(*a) * 2, x, *norm.parameters(x))


def test_backward_keeps_the_input_and_two_numbers_a_row(under, norm):
    x = torch.randn(6, 256, device=under.device).bfloat16().T.contiguous().T.requires_grad_()
    given, saved = [x, *norm.parameters(x)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        norm.ours(*given)
    new = [each for each in saved if each.data_ptr() not in [t.data_ptr() for t in given]]
    assert 0 < sum(each.untyped_storage().nbytes() for each in new) <= 6 * 8


def test_vmap_forward_mode_and_the_meta_device(norm):
    x = torch.randn(2, 3, 8)
    parameters = norm.parameters(x)
    ours, exact = (lambda x, f=f: f(x, *parameters) for f in (norm.ours, norm.exact))
    assert_close(torch.vmap(ours)(x), exact(x))
    assert_close(torch.func.jvp(ours, (x[0],), (x[1],)), torch.func.jvp(exact, (x[0],), (x[1],)))
    results = with_gradients(norm.ours, [each.to("meta") for each in (x, *parameters)], [x.to("meta")])
    assert [each.shape for each in results] == [each.shape for each in (x, x, *parameters)]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (FusedRMSNorm, torch.nn.RMSNorm, {"eps": 1e-3}),
        (FusedRMSNorm, torch.nn.RMSNorm, {"eps": None, "elementwise_affine": False}),
        (FusedLayerNorm, torch.nn.LayerNorm, {"eps": 1e-3}),
        (FusedLayerNorm, torch.nn.LayerNorm, {"bias": False}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_modules_and_their_state_dicts(ours, theirs, options, dtype):
    x = torch.randn(3, 4, 8, dtype=dtype) / 100
    for kinds in ((ours, theirs), (theirs, ours)):
        source, target = (kind((4, 8), dtype=dtype, **options) for kind in kinds)
        assert_close(source(x), target(x))
        for parameter in source.parameters():
            torch.nn.init.normal_(parameter)
        target.load_state_dict(source.state_dict())
        with trace() as calls:
            assert_close(source(x), target(x))
        assert len(calls) == 1


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x, w: fused_rms_norm_fn(x, w[:7]),
            InputError,
            r"weight is \(7,\) but x, of shape \(4, 8\), ends in \(8,\)",
        ),
        (lambda x, w: fused_rms_norm_fn(x, w[0]), InputError, r"weight is \(\) but"),
        (lambda x, w: fused_rms_norm_fn(x, w.to("meta")), InputError, "weight is on meta but x is on cpu"),
        (lambda x, w: fused_rms_norm_fn(x.long(), w), InputError, "x must be fp32.*not torch.int64"),
        (lambda x, w: fused_rms_norm_fn(x, w, residual=x[:2]), InputError, r"residual is \(2, 8\) but x is \(4, 8\)"),
        (lambda x, w: fused_rms_norm_fn(x, w, rounding="lama"), InputError, "Did you mean 'llama'"),
        (lambda x, w: fused_rms_norm_fn(x, w, -1.0), InputError, "eps must be a number from 0, not -1.0"),
        (lambda x, w: fused_rms_norm_fn(x, w, "1e-6"), InputError, "eps must be a number"),
        (lambda x, w: fused_rms_norm_fn(x, (8,)), TypeError, "weight must be a tensor, not tuple"),
        (lambda x, w: FusedRMSNorm(7)(x), InputError, r"weight is \(7,\)"),
        (lambda x, w: fused_layer_norm(x, 7), InputError, r"normalized_shape is \(7,\) but x.*ends in \(8,\)"),
        (lambda x, w: fused_layer_norm(x, [8], w[:7]), InputError, r"weight is \(7,\) but normalized_shape is \(8,\)"),
        (
            lambda x, w: fused_layer_norm(x, 8, w, w[None]),
            InputError,
            r"bias is \(1, 8\) but normalized_shape is \(8,\)",
        ),
        (lambda x, w: fused_layer_norm(x, 8, w, w.to("meta")), InputError, "bias is on meta but x is on cpu"),
        (lambda x, w: fused_layer_norm(x, (8,), 1e-6), TypeError, "apex takes eps third; here write eps=1e-06"),
        (lambda x, w: fused_layer_norm(x, w, w), TypeError, "normalized_shape must be sizes"),
    ],
)
def test_bad_input_after_good_input(call, error, message, needs_gradient):
    x, w = torch.randn(4, 8, requires_grad=needs_gradient), torch.randn(8)
    fused_rms_norm_fn(x, w), fused_layer_norm(x, 8, w, w)
    with trace() as calls, pytest.raises(error, match=message):
        call(x, w)
    assert not calls
