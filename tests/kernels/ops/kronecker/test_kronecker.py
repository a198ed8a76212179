"""The Kronecker factor update under every implementation, and what its Triton kernel compiles to."""

import pytest
import torch
import torch._dynamo.testing
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fusetune_kernels as fk
from fusetune.plan.grids import expand, locate
from fusetune.plan.presets import presets_of
from fusetune_core.errors import InputError
from fusetune_kernels.ops.kronecker.description import KERNEL
from fusetune_kernels.runtime.devices import tf32_allowed
from support.implementations import HAS_GPU
from support.interpreter import traffic
from support.targets import CI_TARGETS, DEVICES, SHARED_BYTES, launches, matmul_precision, sample_space


def updated(factors, grad, beta):
    grad = grad.to(factors[0].dtype)
    return [factors[0].lerp(grad @ grad.T, 1 - beta), factors[1].lerp(grad.T @ grad, 1 - beta)]


def factors_for(grad, dtype=torch.float32):
    return [torch.randn(size, size, dtype=dtype, device=grad.device) for size in grad.shape]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (16, 32), (96, 200), (131, 70), (0, 5)])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
def test_matches_fp64(under, dtype, shape, layout):
    grad = torch.randn(shape[0], 2 * shape[1], dtype=dtype, device=under.device)[:, ::2]
    grad = {"rows": grad.contiguous(), "columns": grad.T.contiguous().T, "strided": grad}[layout]
    left, right = factors_for(grad)
    factors = {"rows": [left, right], "columns": [left.T, right], "strided": [left, right.repeat(1, 2)[:, ::2]]}[layout]
    expected = updated([each.double() for each in factors], grad, 0.9)
    assert fk.update_kronecker_factors(factors, grad, 0.9) is None
    for factor, exact, depth in zip(factors, expected, reversed(shape), strict=True):
        lost = depth * 2**-24  # tensor cores truncate their sums, so the error grows with each term
        assert_close(factor, exact.float(), rtol=1.3e-6 + lost, atol=1e-5 + lost)


@pytest.mark.parametrize("beta", [0.0, 0.3, 0.5, 0.95, 1.0])
def test_every_config_keeps_lerps_arithmetic(under, beta):
    grad = torch.randint(-5, 6, (272, 144), device=under.device).float()
    start = factors_for(grad)
    expected, name = updated(start, grad, beta), {"cpu": "numba"}.get(under.role, under.role)
    count = 2 if under.role == "triton" else 20
    for params in sample_space("kronecker", {"rows": 272, "columns": 144}, under.hardware, name, count, seed=beta):
        factors = [each.clone() for each in start]
        with under.using(params):
            fk.update_kronecker_factors(factors, grad, beta)
        slack = 1e-5 if under.interpreted else 0  # the interpreter's `fma` rounds twice
        assert_close(factors, expected, rtol=slack, atol=slack, msg=lambda text, params=params: f"{params}: {text}")


@pytest.mark.parametrize("autocast", [False, True])
def test_no_tf32_unless_allowed(under, autocast):
    grad = torch.full((16, 16), 1 + 2**-12, device=under.device)
    factors = factors_for(grad)
    with torch.autocast(under.device.type, enabled=autocast):
        fk.update_kronecker_factors(factors, grad, 0)
    assert_close(factors[0], torch.full_like(grad, 16.0078125))


def test_the_matmul_precision_is_part_of_the_problem_and_beta_is_not():
    grad, before = torch.randn(4, 4), torch.get_float32_matmul_precision()
    try:
        with fk.trace() as calls:
            for precision, beta in (("highest", 0.0), ("highest", 0.9), ("high", 0.9)):
                torch.set_float32_matmul_precision(precision)
                fk.update_kronecker_factors(factors_for(grad), grad, beta)
    finally:
        torch.set_float32_matmul_precision(before)
    assert [call.problem["tf32"] for call in calls] == [False, False, True]
    assert calls[0].problem == calls[1].problem


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_preset_covers_a_call_whatever_the_matmul_precision(dtype, precision):
    swept = {job.problem for job in expand(presets_of([locate("kronecker")])["kronecker-full"])}
    args = KERNEL.make_inputs(KERNEL.problem({"dtype": dtype}), torch.device("meta"))
    with matmul_precision(precision):
        called = KERNEL.problem_for(*args)
    assert called in swept
    assert called == KERNEL.problem({"dtype": dtype, "tf32": precision == "high"})
    assert called["tf32"] is ((dtype, precision) == ("fp32", "high"))


class Products(TorchDispatchMode):
    """Notes the dtypes of each matrix product, and whether TF32 was allowed while it ran."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), named=None):
        result = operator(*args, **(named or {}))
        if operator.overloadpacket is torch.ops.aten.mm:
            self.seen.append((args[0].dtype, result.dtype, tf32_allowed()))
        return result


@pytest.mark.parametrize(
    ("dtype", "capability", "fp16_sums", "multiplied"),
    [
        ("bf16", (9, 0), True, torch.bfloat16),
        ("fp16", (8, 0), False, torch.float16),
        ("fp16", (8, 0), True, torch.float32),
        ("bf16", (7, 5), False, torch.float32),
    ],
)
def test_pytorch_multiplies_a_half_gradient_as_it_is_where_it_can(
    monkeypatch, dtype, capability, fp16_sums, multiplied
):
    """It leaves the matmul precision alone too, which other threads of a job are reading."""
    problem = KERNEL.problem({"dtype": dtype, "rows": 8, "columns": 24})
    args = KERNEL.make_inputs(problem, torch.device("meta"))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch._C, "_get_cublas_allow_fp16_accumulation", lambda: fp16_sums)
    with matmul_precision("high"), Products() as products:
        KERNEL.implementation("torch").prepare(problem, {}, *args)(*args)
    assert products.seen == [(multiplied, torch.float32, True)] * 2


def test_pytorchs_products_of_halves_update_the_right_factors(monkeypatch):
    grad = torch.randint(-5, 6, (8, 24)).bfloat16()
    factors, mm = factors_for(grad), torch.mm
    expected = updated(factors, grad, 0.75)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: mm(a.to(out_dtype), b.to(out_dtype)))  # no CPU has it
    args = *factors, grad, 0.25
    KERNEL.implementation("torch").prepare(KERNEL.problem({"dtype": "bf16"}), {}, *args)(*args)
    assert_close(factors, expected, rtol=0, atol=0)


def test_autograd_sees_the_write_and_records_nothing(under):
    grad = torch.randn(3, 5, device=under.device, requires_grad=True)
    factors = factors_for(grad)
    loss = (factors[0] @ grad).sum()
    fk.update_kronecker_factors(factors, grad, 0.5)
    assert not factors[0].requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_factor_dtypes_go_to_pytorch(dtype):
    grad = torch.randn(5, 7, dtype=dtype)
    factors = factors_for(grad, dtype)
    expected = updated(factors, grad, 0.9)
    fk.update_kronecker_factors(factors, grad, 0.9)
    assert_close(factors, expected, rtol=0, atol=0)


def test_a_changing_beta_compiles_at_most_twice():
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    step = torch.compile(lambda *args: fk.update_kronecker_factors(*args), backend=counter, fullgraph=True)
    grad = torch.randn(6, 9)
    factors = factors_for(grad)
    for n in range(1, 15):
        expected = updated(factors, grad, 1 - 1 / n)
        step(factors, grad, 1 - 1 / n)
        assert_close(factors, expected)
    assert counter.frame_count <= 2
    torch.library.opcheck(torch.ops.fusetune.update_kronecker_factors, (*factors, grad, torch.tensor(0.5)))


@pytest.mark.parametrize(
    ("right", "grad", "message"),
    [
        (torch.ones(4, 4), torch.ones(3, 5), r"\[1\] must be \(5, 5\) for a grad of \(3, 5\), not \(4, 4\)"),
        (torch.ones(5, 5).double(), torch.ones(3, 5), "one dtype, not torch.float32 and torch.float64"),
        (torch.ones(5, 5), torch.ones(3, 5).double(), "is torch.float32, which cannot hold .* torch.float64"),
        (torch.ones(5, 5, device="meta"), torch.ones(3, 5), "is on meta but grad is on cpu"),
        (torch.ones(5).expand(5, 5), torch.ones(3, 5), "is expanded"),
        (torch.ones(5, 5), torch.ones(15), r"must be a matrix, not \(15,\)"),
        (None, torch.ones(3, 3), "two share their memory"),
    ],
)
def test_bad_input_writes_nothing(right, grad, message):
    left = torch.ones(3, 3)
    with pytest.raises(InputError, match=message):
        fk.update_kronecker_factors([left, left if right is None else right], grad, 0.5)
    assert torch.equal(left, torch.ones(3, 3))


@pytest.mark.skipif(HAS_GPU, reason="addresses are seen only in the interpreter")
def test_triton_writes_each_element_once_and_stays_in_bounds():
    problem = KERNEL.problem({"rows": 150, "columns": 70})
    args = KERNEL.make_inputs(problem, torch.device("cpu"))
    params = KERNEL.default(problem, DEVICES["sm_90"]).params | {"tile": 32, "group": 4}
    with traffic() as seen:
        KERNEL.implementation("triton").prepare(problem, params, *args)(*args)
    assert seen.stray(*args[:3]) == 0
    assert sum(len(addresses) for addresses, _ in seen.stores) == 150**2 + 70**2


@pytest.mark.parametrize("arch", [a if a == "sm_90" else pytest.param(a, marks=pytest.mark.full) for a in CI_TARGETS])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_hungriest_config_fits_in_shared_memory(arch, dtype):
    space = sample_space("kronecker", {"dtype": dtype}, DEVICES[arch], "triton", 10_000)
    params = max(space, key=lambda c: (c["math"] != "ieee", c["tile"] * c["depth"] * c["stages"], c["warps"]))
    assert launches("kronecker", {"dtype": dtype}, arch, params)[0].shared <= SHARED_BYTES[arch]
