"""The Gram kernel's wide tiles, blending in parts, persistence and descriptors: their values and their binaries."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fusetune_kernels.ops.kronecker.description import KERNEL
from fusetune_kernels.ops.kronecker.spaces import ADDED
from support.implementations import HAS_GPU
from support.interpreter import traffic
from support.targets import DEVICES, SHARED_BYTES, Described, inspect

pytest.importorskip("triton")
full = pytest.mark.full
triton_only = pytest.mark.parametrize("under", ["triton"], indirect=True)
LARGE = {"rows": 4096, "columns": 4096, "dtype": "bf16"}
PLAIN = {"tile": 128, "depth": 64, "group": 8, "warps": 8, "stages": 3, "math": "ieee"}
SMALL = PLAIN | {"tile": 32, "depth": 32, "group": 4, "warps": 4}
EVERYTHING = {"span": 2, "parts": 4, "programs": 5, "loads": "descriptors"}


def space(point, arch):
    return KERNEL.spaces(KERNEL.problem(point), DEVICES[arch])["triton"]


def integers(*shape, device, dtype=torch.float32):
    """Their products and a blend by a quarter are exact, in any order."""
    return torch.randint(-5, 6, shape, device=device).to(dtype)


def check(params, *grads):
    """Prepares for the first gradient, and updates unsymmetric factors, one of them transposed, with each."""
    launch = None
    for grad in grads:
        left, right = (integers(size, size, device=grad.device) for size in grad.shape)
        args, wide = (left, right.T, grad, 0.25), grad.float()
        expected = left.lerp(wide @ wide.T, 0.25), right.T.lerp(wide.T @ wide, 0.25)
        launch = launch or KERNEL.implementation("triton").prepare(KERNEL.problem_for(*args), params, *args)
        launch(*args)
        assert_close(args[:2], expected, rtol=0, atol=0)


@triton_only
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "design",
    [
        {"loads": "descriptors"},
        EVERYTHING,
        *(pytest.param({name: 2}, marks=full) for name in ("span", "parts", "programs")),
    ],
    ids=str,
)
def test_odd_sizes_match_the_reference(under, design, transposed):
    grad = integers(75, 48, device=under.device, dtype=torch.bfloat16)[:, :41]
    check(SMALL | design, grad.T if transposed else grad)


@full
@triton_only
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "design"),
    [
        (torch.float16, EVERYTHING | {"parts": 8}),
        (torch.bfloat16, {"span": 2, "parts": 4}),
        (torch.bfloat16, {"loads": "specialised", "programs": 2}),
        (torch.float32, {"loads": "descriptors", "parts": 2, "depth": 32, "math": "tf32x3"}),
    ],
    ids=str,
)
def test_full_sized_tiles_match_the_reference(under, dtype, design, transposed):
    if HAS_GPU and design.get("loads") == "specialised" and under.hardware.arch != "sm_100":
        pytest.skip("only sm_100 specialises warps")
    grad = integers(301, 136, device=under.device, dtype=dtype)
    check(PLAIN | design, grad.T if transposed else grad)


@triton_only
def test_an_unaligned_call_falls_back_to_pointers(under):
    memory = integers(1000, device=under.device, dtype=torch.bfloat16)
    check(SMALL | EVERYTHING, *(memory[offset : offset + 960].view(40, 24) for offset in (0, 1, 8)))
    for grad in (memory[:920].view(40, 23), memory[:960].view(40, 24)[:, ::2], memory[:24].expand(40, 24)):
        check(SMALL | EVERYTHING, grad)


@triton_only
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1)], ids=str)
def test_a_single_row_or_column_through_descriptors(under, shape):
    check(SMALL | EVERYTHING, integers(*shape, device=under.device, dtype=torch.bfloat16))


@triton_only
def test_symmetric_factors_stay_exactly_symmetric(under):
    """The blend rounds. The products do not, since the interpreter's BLAS may sum each element in another order."""
    grad = integers(100, 72, device=under.device, dtype=torch.bfloat16)
    args = grad.new_ones(100, 100).float(), grad.new_ones(72, 72).float(), grad, 0.05
    KERNEL.implementation("triton").prepare(KERNEL.problem_for(*args), SMALL | EVERYTHING, *args)(*args)
    assert all(torch.equal(factor, factor.T) for factor in args[:2])


@pytest.mark.skipif(HAS_GPU, reason="addresses are seen only in the interpreter")
@pytest.mark.parametrize(
    ("rows", "design"),
    [
        (150, EVERYTHING | {"group": 2, "parts": 2}),
        (150, {"span": 2, "group": 1}),
        pytest.param(330, {"programs": 7}, marks=full),
        pytest.param(330, {"programs": 1000, "group": 8}, marks=full),
        pytest.param(330, {"programs": 1, "group": 1}, marks=full),
    ],
    ids=str,
)
def test_each_element_is_blended_once_and_nothing_strays(rows, design):
    problem = KERNEL.problem({"rows": rows, "columns": 24, "dtype": "bf16"})
    args = KERNEL.make_inputs(problem, torch.device("cpu"))
    with traffic() as seen:
        KERNEL.implementation("triton").prepare(problem, SMALL | design, *args)(*args)
    stored = np.concatenate([addresses for addresses, _ in seen.stores])
    assert seen.stray(*args[:3]) == 0
    assert len(stored) == len(np.unique(stored)) == rows**2 + 24**2


@pytest.mark.parametrize(
    ("point", "arch", "loads"),
    [
        (LARGE, "sm_80", ("pointers",)),
        (LARGE, "gfx942", ("pointers",)),
        (LARGE | {"rows": 4097}, "sm_90", ("pointers", "descriptors")),
        (LARGE | {"rows": 4097, "transpose": "0-1"}, "sm_90", ("pointers",)),
        (LARGE | {"transpose": "strided"}, "sm_90", ("pointers",)),
        (LARGE, "sm_100", ("pointers", "descriptors", "specialised")),
    ],
    ids=str,
)
def test_descriptors_are_offered_only_where_they_work(point, arch, loads):
    assert space(point, arch).parameters["loads"] == loads


def test_a_stored_config_is_still_in_the_space_and_no_default_is_an_untimed_design():
    assert PLAIN in space(LARGE, "sm_90")
    for device in DEVICES.values():
        assert ADDED.items() <= KERNEL.default(KERNEL.problem(LARGE), device).params.items()


@pytest.mark.parametrize(
    ("arch", "rows", "tile"), [("sm_80", 4096, 64), ("sm_90", 4096, 128), ("sm_90", 4097, 64), ("sm_100", 4096, 128)]
)
def test_a_large_fp32_gradient_gets_the_largest_tile_that_does_not_spill(arch, rows, tile):
    problem = KERNEL.problem({"rows": rows, "columns": 4096, "dtype": "fp32"})
    assert KERNEL.default(problem, DEVICES[arch]).params["tile"] == tile


@pytest.mark.parametrize(
    ("arch", "design", "registers"),
    [
        ("sm_90", {"parts": 2, "loads": "descriptors"}, 208),
        pytest.param("sm_90", {"span": 2, "parts": 8, "programs": 132, "loads": "descriptors"}, 255, marks=full),
        pytest.param("sm_90", {"parts": 8}, 128, marks=full),  # so an SM holds two programs
        pytest.param("sm_90", {"span": 2, "parts": 4}, 255, marks=full),
        pytest.param("sm_80", {"span": 2, "parts": 8, "depth": 32}, 255, marks=full),
        pytest.param("sm_80", {"parts": 4, "programs": 108, "depth": 32}, 255, marks=full),
        pytest.param("sm_100", {"span": 2, "parts": 8, "programs": 148, "loads": "descriptors"}, 255, marks=full),
        pytest.param("sm_100", {"parts": 2, "programs": 148, "loads": "specialised"}, 255, marks=full),
    ],
    ids=str,
)
def test_what_a_design_compiles_to(arch, design, registers):
    params = PLAIN | ADDED | design
    assert params in space(LARGE, arch)
    (launched,) = inspect("kronecker", LARGE, arch, params)
    assert launched.usage.registers <= registers
    assert (launched.usage.spill_bytes, launched.usage.load_bits, launched.usage.store_bits) == (0, 128, 128)
    assert launched.shared <= SHARED_BYTES[arch]
    assert not launched.serialised
    described = any(isinstance(argument, Described) for argument in launched.arguments)
    assert described == ("cp.async.bulk.tensor" in launched.assembly) == (params["loads"] != "pointers")
    assert ("setmaxnreg" in launched.assembly) == (params["loads"] == "specialised")
    assert params["programs"] in (0, launched.grid[0])


@full
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_the_hungriest_design_fits_in_shared_memory(arch):
    def hunger(c):
        return (1 + c["span"]) * c["depth"] * c["stages"], c["loads"] == "specialised", c["programs"], -c["parts"]

    params = max((c for c in space(LARGE, arch) if c["loads"] != "pointers"), key=hunger)
    assert inspect("kronecker", LARGE, arch, params)[0].shared <= SHARED_BYTES[arch]
