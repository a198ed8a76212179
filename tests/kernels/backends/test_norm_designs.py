"""The norms' pipelined backward pass and its whole-row blocks: their values, and what they compile to."""

import re

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.types import Config
from fusetune_kernels.ops.norm.spaces import pipeline_bytes, triton_default, triton_space
from fusetune_kernels.registry import find_kernel
from support.implementations import Under
from support.norms import agree, rms_formula
from support.targets import DEVICES, SHARED_BYTES, inspect, launches

pytest.importorskip("triton")

WIDE = {"hidden_size": 16384}
LEAN = [
    WIDE | {"dtype": "fp16", "rounding": "llama"},
    WIDE | {"weight": "none"},
    {"hidden_size": 12288, "rounding": "llama"},
    {"hidden_size": 14336, "rounding": "gemma", "frozen": True},
]
WHOLE_ROW = {"rows": 1, "block": 16384, "warps": 16}


def backward(name, point):
    return find_kernel(name).problem(point | {"pass": "backward"})


def gradient_kernel(launched):
    return next(each for each in launched if each.name == "norm_backward")


def only_in_full(*values):
    return [pytest.param(*each, marks=pytest.mark.full) for each in values]


def layer_norm(x, weight, bias):
    return fk.fused_layer_norm(x, weight.shape, weight, bias)


def layer_formula(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


def rms_norm_of_a_sum(x, weight, residual):
    return fk.fused_rms_norm_fn(x, weight, residual=residual)


def rms_formula_of_a_sum(x, weight, residual):
    return rms_formula(x + residual, weight), x + residual


@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((7, 200), {"rows": 2, "block": 256, "programs": 3, "stages": 3}),
        ((5, 200), {"rows": 1, "block": 128, "programs": 4, "stages": 2}),
        ((2, 200), {"rows": 1, "block": 256, "programs": 2, "stages": 4}),  # fewer tiles than stages
        ((3, 9000), WHOLE_ROW | {"programs": 2}),
        pytest.param((3, 16384), WHOLE_ROW | {"programs": 2, "stages": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_each_design_agrees_with_the_formula(shape, params):
    under = Under("triton")
    x, residual, *grads = torch.randn(4, *shape, device=under.device)
    weight, bias = torch.randn(2, shape[1], device=under.device)
    with under.using(params):
        agree(layer_norm, layer_formula, x, weight, bias)
        agree(rms_norm_of_a_sum, rms_formula_of_a_sum, x, weight, residual, grads=grads)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_config_stored_without_stages_is_in_the_space_and_gives_the_same_results(name):
    kernel, problem = find_kernel(name), backward(name, {"seq_len": 7, "hidden_size": 128, "transpose": "0-2"})
    stored = {"rows": 2, "block": 128, "warps": 1, "programs": 132, "copy": False}
    assert stored in triton_space(problem, DEVICES["sm_90"])
    args = kernel.make_inputs(problem, Under("triton").device)
    plain, pipelined = (
        kernel.prepare(problem, Config.of("triton", stored | {"programs": 2} | more), *args)(*args)
        for more in ({}, {"stages": 3})
    )
    assert_close(pipelined, plain)


@pytest.mark.parametrize("arch", DEVICES)
def test_the_space_holds_both_designs_and_the_former_default(arch):
    device = DEVICES[arch]
    for name in ("rms_norm", "layer_norm"):
        problem, common = backward(name, WIDE), {"programs": 2 * device.units, "copy": False}
        space, former = triton_space(problem, device), {"rows": 1, "block": 4096, "warps": 8}
        assert all(common | each in space for each in (former, former | {"stages": 3}, WHOLE_ROW))
        assert (common | WHOLE_ROW | {"stages": 4} in space) == (arch == "gfx942")  # 288 KiB of buffers on NVIDIA
        assert triton_default(problem, device)["stages"] == 1


def test_stages_are_not_offered_where_no_program_has_a_second_tile():
    assert {c["stages"] for c in triton_space(backward("rms_norm", {"seq_len": 4}), DEVICES["sm_90"])} == {1}


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", *only_in_full(["sm_80"], ["sm_100"])])
def test_stages_fetch_tiles_ahead(arch):
    problem = backward("rms_norm", {})
    params = triton_default(problem, DEVICES[arch]) | {"stages": 3}
    staged = gradient_kernel(inspect("rms_norm", problem.axes, arch, params))
    assert (staged.usage.spill_bytes, staged.usage.load_bits, staged.usage.store_bits) == (0, 128, 128)
    if arch == "gfx942":
        plain = gradient_kernel(launches("rms_norm", problem.axes, arch))
        ahead, once = (len(re.findall("(buffer|global)_load_dwordx4", each.assembly)) for each in (staged, plain))
        assert ahead > 2 * once
    else:
        assert "cp.async.cg" in staged.assembly
        assert staged.shared <= pipeline_bytes(problem, params, arch) <= 1.05 * staged.shared


@pytest.mark.full
@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("rms_norm", WIDE | {"residual": True}),
        ("rms_norm", {"hidden_size": 8192, "weight": "fp32", "rounding": "llama"}),
        ("rms_norm", {"hidden_size": 128, "seq_len": 65536, "dtype": "fp32", "residual": True}),
        ("layer_norm", {"hidden_size": 10001, "dtype": "fp32"}),
        ("layer_norm", {"hidden_size": 256, "batch": 16, "dtype": "fp32", "transpose": "0-2"}),
        ("layer_norm", {"grad_layout": "expanded", "weight": "fp32"}),
    ],
    ids=str,
)
def test_the_fullest_pipeline_in_a_space_fits_shared_memory(name, point, arch):
    problem = backward(name, point)
    staged = [c for c in triton_space(problem, DEVICES[arch]) if c["stages"] > 1 and not c["copy"]]
    params = max(staged, key=lambda c: (pipeline_bytes(problem, c, arch), c["block"], c["warps"]))
    shared = gradient_kernel(launches(name, problem.axes, arch, params)).shared
    assert shared <= SHARED_BYTES[arch]
    assert shared <= max(pipeline_bytes(problem, params, arch), 4 * params["rows"] * params["block"])


@pytest.mark.parametrize(
    ("point", "arch"),
    [
        (WIDE, "sm_90"),
        *only_in_full(
            *((point, arch) for point in LEAN for arch in ("sm_80", "sm_90", "gfx942")),
            (WIDE | {"residual": True, "weight": "fp32"}, "gfx942"),
        ),
    ],
    ids=str,
)
def test_rms_norm_holds_a_wide_row_by_default_without_a_spill(point, arch):
    launched = inspect("rms_norm", point | {"pass": "backward"}, arch)
    assert launched[0].name == "norm_backward"  # and no pass for the rows' means comes first
    assert (launched[0].usage.spill_bytes, launched[0].usage.load_bits) == (0, 128)


@pytest.mark.parametrize(
    ("name", "point", "arch"),
    [
        ("layer_norm", WIDE, "sm_80"),
        ("rms_norm", WIDE, "sm_100"),
        ("rms_norm", WIDE | {"residual": True}, "sm_90"),
        ("rms_norm", {"hidden_size": 15360, "weight": "fp32"}, "sm_90"),
        ("rms_norm", WIDE | {"dtype": "fp32"}, "sm_90"),
        ("rms_norm", WIDE | {"grad_layout": "expanded"}, "sm_90"),
        ("rms_norm", {"hidden_size": 10001}, "gfx942"),
    ],
    ids=str,
)
def test_a_whole_row_is_no_default_where_it_may_spill(name, point, arch):
    assert triton_default(backward(name, point), DEVICES[arch])["block"] == 4096
