"""SwiGLU and GeGLU under every implementation, against eager PyTorch."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune.measure.check.expected import Expected, outputs_of
from fusetune_core.errors import InputError
from fusetune_kernels.ops.glu.description import KERNEL
from support.targets import sample_space

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, when the interpreter meets infinities

FUNCTIONS = {
    "silu": (fk.swiglu, F.silu),
    "gelu-tanh": (fk.geglu, partial(F.gelu, approximate="tanh")),
    "gelu": (partial(fk.geglu, approximate="none"), F.gelu),
}
DTYPES = [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)]
LAYOUTS = {
    "half": lambda t: torch.cat((t + 1, t), -1)[..., t.shape[-1] :],
    "0-1": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "by columns": lambda t: t.mT.contiguous().mT,
    "reversed": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "interleaved": lambda t: torch.stack((t, t + 1), -1)[..., 0],
    "expanded": lambda t: t[:1, :, :, :1].expand(t.shape),
    "fewer positions": lambda t: torch.cat((t, t), 1)[:, : t.shape[1]],
}


def both(activation, gate, up, grad=None):
    """Our output and gradients, and PyTorch's."""
    ours, activate = FUNCTIONS[activation]
    inputs, found = [t.detach().requires_grad_() for t in (gate, up)], []
    grad = torch.randn_like(gate) if grad is None else grad
    for function in (ours, lambda gate, up: activate(gate) * up):
        out = function(*inputs)
        found.append((out, *torch.autograd.grad(out, inputs, grad)))
    return found


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_it_rounds_as_eager_does(under, activation, dtype):
    """Rounding once would differ on about a quarter of the outputs, and still be close."""
    gate, up = torch.randn(2, 3, 7, 203, device=under.device).to(dtype)
    ours, theirs = both(activation, gate * 1.5, up)
    assert_close(ours, theirs)
    if dtype != torch.float32:
        assert min((a == b).float().mean() for a, b in zip(ours, theirs, strict=True)) > 0.98


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_extreme_gates(under, activation, dtype):
    values = [100, -100, math.inf, -math.inf, math.nan, 0, 88.5, -88.5, 6e4, -6e4, 1e-30]
    gate = torch.tensor(values * 3, dtype=dtype, device=under.device)
    ours, theirs = both(activation, gate, torch.rand_like(gate), torch.rand_like(gate))
    kept = (gate != math.inf) | (activation != "gelu")  # PyTorch's GELU of +inf is NaN on some CPUs
    assert_close([t[kept] for t in ours], [t[kept] for t in theirs], equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_every_half_precision_gate_gives_pytorchs_bits_on_the_cpu(activation, dtype):
    gate = torch.arange(-(2**15), 2**15).short().view(dtype)
    with fk.trace() as calls:
        (out, _, d_up), (expected, _, expected_d_up) = both(activation, gate, torch.randn_like(gate))
    assert {call.config.implementation for call in calls} == {"numba"}
    assert_close((out, d_up), (expected, expected_d_up), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_fp32_is_within_a_few_ulps(under, activation):
    gate = torch.linspace(-20, 20, 4001, device=under.device)
    ones = torch.ones_like(gate)
    ours = both(activation, gate, ones, ones)[0]
    wide = gate.double().requires_grad_()
    value = FUNCTIONS[activation][1](wide)
    exact = value, *torch.autograd.grad(value.sum(), wide), value
    assert_close(ours, exact, rtol=5e-7, atol=3e-6, check_dtype=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_on_each_tensor(under, layout):
    for changed in ([0], [1], [2], [0, 1, 2]):
        tensors = torch.randn(3, 2, 3, 4, 20, device=under.device)
        given = [LAYOUTS[layout](t) if at in changed else t for at, t in enumerate(tensors)]
        before = [t.clone() for t in given]
        with under.using({} if under.role == "torch" else {"copy": False}):
            ours, theirs = both("silu", *given)
        assert_close(ours, theirs)
        assert all(t.is_contiguous() for t in ours)
        assert_close(given, before, rtol=0, atol=0)


def test_two_halves_of_one_tensor_and_nothing_else_is_saved(under):
    fused, saved = torch.randn(2, 5, 48, device=under.device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = fk.swiglu(*fused.chunk(2, -1))
    assert [t.untyped_storage().data_ptr() for t in saved] == [fused.data_ptr()] * 2
    expected = torch.autograd.grad((F.silu(fused[..., :24]) * fused[..., 24:]).sum(), fused)
    for _ in range(2):
        assert_close(torch.autograd.grad(out.sum(), fused, retain_graph=True), expected)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 4), (4, 0), (3, 0, 2), (5, 1), (1, 1, 17)], ids=str)
def test_the_smallest_shapes(under, shape):
    assert_close(*both("silu", *torch.randn(2, *shape, device=under.device)))


@pytest.mark.parametrize("pass_", ["forward", "backward"])
@pytest.mark.parametrize("layout", ["none", "halves", "0-1", "strided", "expanded"])
@pytest.mark.parametrize("under", ["triton", "cpu"], indirect=True)
def test_sampled_configs_pass_the_tuners_check(under, layout, pass_):
    name, width = ("numba", 2500) if under.role == "cpu" else ("triton", 136)
    layouts = {"transpose": layout, "grad_layout": "dense" if layout == "none" else layout}
    point = {"pass": pass_, "seq_len": 3, "batch": 4, "intermediate_size": width, **layouts}
    problem = KERNEL.problem(point)
    args = KERNEL.make_inputs(problem, under.device)
    assert KERNEL.problem_for(*args) == problem
    expected = Expected(KERNEL, problem, args)
    for params in sample_space("glu", point, under.hardware, name, 8 if name == "numba" else 2):
        with under.using(params):
            assert expected.objection(outputs_of(KERNEL(*args), ())) is None, params


def test_each_default_is_in_its_space(under):
    for rows, width, layout in itertools.product((1, 3, 9000), (1, 40, 1536, 14336), ("none", "0-1")):
        problem = KERNEL.problem({"seq_len": rows, "intermediate_size": width, "transpose": layout})
        assert KERNEL.accepts(problem, under.hardware, under.default(KERNEL, problem)), problem


def test_dtypes_are_pytorchs():
    gate, up = torch.randn(2, 4, 8)
    for pair in ((gate.bfloat16(), up), (gate, up.half()), (gate.double(), up.double())):
        assert_close(*both("gelu-tanh", *pair))
    with torch.autocast("cpu"):
        assert_close(*both("silu", gate, up))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fk.swiglu(x, x[:1]), InputError, r"up is \(1, 4\) but gate is \(2, 4\)"),
        (lambda x: fk.swiglu(x.long(), x.long()), InputError, "gate must be fp32"),
        (lambda x: fk.swiglu(x, x.long()), InputError, "up must be fp32"),
        (lambda x: fk.swiglu(x, x.to("meta")), InputError, "up is on meta"),
        (lambda x: fk.swiglu(x, 2.0), TypeError, "up must be a tensor"),
        (lambda x: fk.geglu(x, x, "tan"), InputError, "Did you mean 'tanh'"),
        (lambda x: fk.geglu(x, x, True), InputError, "approximate"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 4))
