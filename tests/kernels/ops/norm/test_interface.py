"""The norms as the compiler, the tuner and a table see them."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo.testing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_kernels.registry import find_kernel
from support.implementations import Under
from support.norms import with_gradients
from support.targets import DEVICES

NAMES = ["rms_norm", "layer_norm"]
LAYOUTS = ["none", "0-1", "1-2", "0-2", "strided", "expanded"]


def block(x, weight, bias):
    out, total = fk.fused_rms_norm_fn(x, weight, residual=x.cos(), rounding="gemma")
    return fk.fused_layer_norm(out, [x.shape[-1]], weight, bias) + fk.fused_rms_norm_fn(total, None)


@pytest.mark.parametrize(("backend", "training"), [("inductor", False), ("aot_eager", True)])
def test_200_lengths_make_at_most_two_graphs(backend, training):
    def both(x, weight, bias):
        return fk.fused_layer_norm(fk.fused_rms_norm_fn(x, weight), (32,), weight, bias)

    torch._dynamo.reset()
    function, counter = block if training else both, torch._dynamo.testing.CompileCounterWithBackend(backend)
    compiled, parameters = torch.compile(function, backend=counter, fullgraph=True), [torch.randn(32), torch.randn(32)]
    for seq in range(1, 201):
        x, grad = torch.randn(2, seq, 32), torch.randn(2, seq, 32)
        with fk.trace() as calls:
            result = with_gradients(compiled, [x, *parameters], [grad]) if training else compiled(x, *parameters)
        assert len(calls) == (6 if training else 2)
        if seq % 50 == 1:
            eager = with_gradients(function, [x, *parameters], [grad]) if training else function(x, *parameters)
            assert_close(result, eager)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("role", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("rms_norm", {"residual": True, "transpose": "0-2"}),
        ("layer_norm", {"transpose": "0-1", "dtype": "bf16", "weight": "fp32", "bias": "none"}),
    ],
)
def test_opcheck(name, point, role):
    kernel = find_kernel(name)
    for pass_, operator in (("forward", name), ("backward", f"{name}_backward")):
        problem = kernel.problem({"dtype": "fp32", "pass": pass_, "seq_len": 5, "batch": 2, "hidden_size": 8} | point)
        *tensors, _ = kernel.make_inputs(problem, torch.device("cpu"))
        if pass_ == "forward":
            tensors = [each if each is None else each.detach().requires_grad_() for each in tensors[:4]]
        with Under(role).using({}):
            results = torch.library.opcheck(getattr(torch.ops.fusetune, operator), (*tensors, 1, 1e-5, "once", True))
        assert set(results.values()) == {"SUCCESS"}


def test_cuda_autocast_gives_torchs_dtypes():
    def dtypes(rms_norm, layer_norm):
        return rms_norm(x, weight).dtype, layer_norm(x, (8,), weight).dtype

    with FakeTensorMode():
        x, weight = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in ((3, 8), (8,)))
        torch.set_autocast_enabled("cuda", True)  # the context manager turns itself off where there is no GPU
        try:
            theirs = dtypes(lambda x, w: torch.rms_norm(x, (8,), w), torch.layer_norm)
            assert dtypes(fk.fused_rms_norm_fn, fk.fused_layer_norm) == theirs
            assert theirs[1] == torch.float32
            assert fk.fused_rms_norm_fn(x, weight, rounding="llama").dtype == torch.bfloat16
        finally:
            torch.set_autocast_enabled("cuda", False)


def test_many_threads_may_call_at_once():
    def step(tensors):
        return with_gradients(block, tensors[:3], tensors[3:])

    inputs = [[torch.randn(shape) for shape in ((256, 512), (512,), (512,), (256, 512))] for _ in range(4)]
    expected = list(map(step, inputs))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(step, inputs * 4)), expected * 4, rtol=0, atol=0)


def round_trip(kernel, problem):
    return kernel.problem_for(*kernel.make_inputs(problem, torch.device("meta")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rms_norm", {"rounding": "llama", "weight": "fp32", "training": True}),
        ("rms_norm", {"residual": True, "frozen": True, "dtype": "fp32", "weight": "fp32"}),
        ("layer_norm", {"weight": "none", "bias": "fp16"}),
    ],
)
def test_a_sweeps_problem_is_what_its_inputs_are_named(name, options):
    kernel = find_kernel(name)
    for (seq, batch, hidden), pass_, layout in itertools.product(
        [(1, 1, 1), (1, 1, 8), (1, 5, 8), (5, 1, 8), (3, 3, 8), (2, 7, 8), (7, 2, 1)], ("forward", "backward"), LAYOUTS
    ):
        point = {"seq_len": seq, "batch": batch, "hidden_size": hidden, "pass": pass_, "transpose": layout}
        problem = kernel.problem(point | {"grad_layout": layout.replace("none", "dense")} | options)
        assert round_trip(kernel, problem) == problem == kernel.problem(problem.axes)


def problems_of(x):
    with fk.trace() as calls:
        with_gradients(fk.fused_rms_norm_fn, [x, torch.randn(x.shape[-1])], [x])
    return [call.problem for call in calls]


def test_a_recorded_call_can_be_made_again():
    kernel, x = find_kernel("rms_norm"), torch.randn(4, 3, 5, 8)
    views = [x.permute(order) for order in itertools.permutations(range(4))]
    for view in (*views, x[..., ::2], x[0, 0, 0], x[:, :1, :, :1].expand(x.shape)):
        for problem in problems_of(view):
            assert round_trip(kernel, problem) == problem == kernel.problem(problem.axes)


def test_the_same_rows_are_one_problem():
    found = [problems_of(torch.randn(shape)) for shape in ((6, 8), (1, 6, 8), (6, 1, 8), (1, 1, 6, 8))]
    assert found[1:] == found[:-1]
    point = {"dtype": "fp32", "seq_len": 6, "hidden_size": 8, "training": True}
    assert found[0][0] == find_kernel("rms_norm").problem(point)


@pytest.mark.parametrize("name", NAMES)
def test_every_preset_problem_has_a_default_in_its_space(name):
    kernel = find_kernel(name)
    sweeps = [*kernel.presets[f"{name.replace('_', '-')}-full"], {"hidden_size": [1, 5], "seq_len": [1, 3]}]
    for sweep in sweeps:
        for values in itertools.product(*sweep.values()):
            problem = kernel.problem(dict(zip(sweep, values, strict=True)))
            for device, implementation in ((Under("cpu").hardware, "numba"), (DEVICES["sm_90"], "triton")):
                default = kernel.default(problem, device)
                assert default.implementation == implementation
                assert kernel.accepts(problem, device, default)


@pytest.mark.parametrize(
    ("config", "rms", "layer"),
    [
        ({"model_type": "llama", "hidden_size": 64, "rms_norm_eps": 1e-5}, [(64, "llama")], []),
        ({"model_type": "gemma2", "hidden_size": 64, "rms_norm_eps": 1e-6}, [(64, "gemma")], []),
        (
            {"model_type": "qwen3", "hidden_size": 64, "rms_norm_eps": 1e-6, "num_attention_heads": 4, "head_dim": 32},
            [(64, "llama"), (32, "llama")],
            [],
        ),
        ({"model_type": "gpt_neox", "hidden_size": 64, "layer_norm_eps": 1e-5}, [], [64]),
        ({"model_type": "gpt2", "n_embd": 48, "layer_norm_epsilon": 1e-5}, [], [48]),
    ],
)
def test_a_models_config_gives_its_norms(config, rms, layer):
    assert [(*s["hidden_size"], *s["rounding"]) for s in find_kernel("rms_norm").from_model(config)] == rms
    assert [s["hidden_size"][0] for s in find_kernel("layer_norm").from_model(config)] == layer
