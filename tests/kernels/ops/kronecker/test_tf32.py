"""Where TF32 is allowed, the Triton kernels round their operands. The interpreter truncates them, as a GPU does."""

import pytest
import torch
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_kernels.registry import find_kernel
from support.norms import with_gradients
from support.targets import DEVICES, SHARED_BYTES, inspect, matmul_precision, sample_space

pytest.importorskip("triton")
triton_only = pytest.mark.parametrize("under", ["triton"], indirect=True)
full = pytest.mark.full
KRONECKER = {"tf32": True}
ATTENTION = {"dtype": "fp32", "head_dim": 64, "causal": True}


@pytest.fixture(autouse=True)
def _needs_nvidia():
    if torch.version.hip:
        pytest.skip("our kernels use no TF32 on AMD")


def bias(actual, exact):
    """By what share `actual` is too large. Truncating both operands of one product gives about -7e-4."""
    return float((actual.detach().double() * exact).sum() / exact.square().sum()) - 1


@triton_only
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("value", "rounded"),
    [
        (1 + 2**-11 - 2**-23, 1.0),
        (1 + 2**-11, 1 + 2**-10),
        (-1 - 2**-11, -1 - 2**-10),
        (2 - 2**-12, 2.0),
        (float("inf"), float("inf")),
        (torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32), float("nan")),  # the NaN that a GPU makes
    ],
    ids=str,
)
def test_an_operand_is_rounded_to_the_nearest(under, value, rounded):
    grad = torch.as_tensor(value, device=under.device).view(1, 1)
    factors = [torch.zeros_like(grad), torch.zeros_like(grad)]
    with matmul_precision("high"):
        fk.update_kronecker_factors(factors, grad, 0.75)
    assert_close(factors, [torch.full_like(grad, rounded**2 / 4)] * 2, rtol=0, atol=0, equal_nan=True)


@triton_only
def test_the_factors_are_unbiased(under):
    grad = torch.randn(64, 96, device=under.device)
    factors = [grad.new_zeros(size, size) for size in grad.shape]
    with matmul_precision("high"):
        fk.update_kronecker_factors(factors, grad, 0)
    for factor, rows in zip(factors, (grad.double(), grad.double().T), strict=True):
        assert abs(bias(factor, rows @ rows.T)) < 5e-5
        assert (factor - rows @ rows.T).abs().max() > 1e-3  # so it was TF32


@triton_only
@pytest.mark.parametrize(("dim", "params"), [(32, {}), (128, {"channels": 64})], ids=["whole", "chunked"])
def test_attention_and_its_gradients_are_unbiased(under, dim, params):
    def exact(q, k, v):
        return (torch.einsum("bqhd,bkhd->bhqk", q, k) / dim**0.5).softmax(3).matmul(v.transpose(1, 2)).transpose(1, 2)

    *tensors, grad = torch.randn(4, 1, 64, 1, dim, device=under.device)
    with matmul_precision("high"), under.using(params):
        results = with_gradients(fk.flash_attention, tensors, [grad])
    for result, value in zip(results, with_gradients(exact, [t.double() for t in tensors], [grad]), strict=True):
        assert abs(bias(result, value.detach())) < 1.5e-4
        assert (result - value).abs().max() > 2e-5  # so it was TF32


@pytest.mark.parametrize(
    ("name", "point", "arch"),
    [
        ("kronecker", KRONECKER, "sm_90"),
        ("attention", ATTENTION, "sm_90"),
        *(pytest.param("kronecker", KRONECKER, arch, marks=full) for arch in ("sm_80", "sm_100")),
        *(pytest.param("attention", ATTENTION, arch, marks=full) for arch in ("sm_80", "sm_100")),
        *(
            pytest.param("attention", ATTENTION | {"pass": "backward"}, arch, marks=full)
            for arch in ("sm_80", "sm_90", "sm_100")
        ),
    ],
    ids=str,
)
def test_rounding_is_one_instruction_and_spills_nothing(name, point, arch):
    for launched in inspect(name, point, arch, precision="high"):
        assert "cvt.rna.tf32.f32" in launched.assembly
        assert launched.usage.spill_bytes == 0
        assert not launched.serialised


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_80", marks=full), pytest.param("sm_100", marks=full)])
def test_the_rounded_operands_of_the_hungriest_config_fit_in_shared_memory(arch):
    space = [c for c in sample_space("kronecker", KRONECKER, DEVICES[arch], "triton", 10_000) if c["math"] == "tf32"]
    params = max(space, key=lambda c: (c["tile"] * c["depth"] * (c["stages"] + 1), c["warps"], c["tile"], c["group"]))
    assert inspect("kronecker", KRONECKER, arch, params)[0].shared <= SHARED_BYTES[arch]


def test_amd_is_offered_no_tf32_and_gets_no_ptx_if_it_is_forced():
    kronecker, attention, amd = find_kernel("kronecker"), find_kernel("attention"), DEVICES["gfx942"]
    assert {c["math"] for c in kronecker.spaces(kronecker.problem(KRONECKER), amd)["triton"]} == {"ieee"}
    assert "tensor_cores" not in attention.default(attention.problem(ATTENTION), amd).params
    params = kronecker.default(kronecker.problem(KRONECKER), amd).params | {"math": "tf32", "tile": 32}
    assert "xf32" in inspect("kronecker", KRONECKER, "gfx942", params)[0].assembly
