"""The check before timing, in this process: what it must accept and what it must not."""

import math
from dataclasses import replace

import pytest
import torch

from fusetune.measure import memory_needed
from fusetune.measure.check.tensors import Copy, same_bits
from fusetune.measure.check.watch import Allocations, GuardedAllocations
from fusetune.measure.check.workload import Workload
from fusetune.measure.failures import Failure
from fusetune_core.types import Config, Problem
from fusetune_kernels.kernel import Implementation
from fusetune_kernels.registry import BUILT_IN, find_kernel
from fusetune_kernels.runtime.devices import DTYPES, describe_device
from support import faulty

CPU = torch.device("cpu")


def workload(kernel, problem):
    return Workload(kernel, problem, CPU, 1, lambda: None)


def objection(make, reference, launch, dtype="fp32", seed=0, **described):
    def make_inputs(problem, device):
        torch.manual_seed(seed)
        return tuple(each.to(DTYPES[dtype]) for each in make())

    kernel = replace(
        faulty.double,
        make_inputs=make_inputs,
        reference=lambda problem, *args: reference(*args),
        implementations=(Implementation("ours", lambda *args: launch),),
        **described,
    )
    try:
        workload(kernel, Problem.of("double", "forward", dtype, {})).check(Config.of("ours"), lambda: None)
    except Failure as failure:
        return failure.message


def one_by_one(x):
    """The worst order: each term is added to one fp32 total."""
    return torch.tensor(x.float().numpy().cumsum(-1, dtype="float32")[..., -1]).to(x.dtype)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("shape", [(64, 16384), (4, 262144), (100_000,)])
@pytest.mark.parametrize("term", [lambda x: x, lambda x: x * x / 16], ids=["signed", "positive"])
def test_another_summation_order_is_right(dtype, shape, term):
    def make():
        return [term(torch.randn(shape))]

    assert objection(make, lambda x: x.sum(-1), one_by_one, dtype) is None


def test_a_single_sum_that_cancels_is_right():
    for seed in range(150):
        assert objection(lambda: [torch.randn(20_000)], torch.sum, one_by_one, seed=seed) is None


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_a_blocked_product_is_right_until_it_drops_a_term(dtype):
    def make():
        return torch.randn(40, 512), torch.randn(512, 24)

    def blocked(a, b):
        return sum(a[:, k : k + 32].float() @ b[k : k + 32].float() for k in range(0, len(b), 32)).to(a.dtype)

    assert objection(make, torch.mm, blocked, dtype) is None
    assert "error" in objection(make, torch.mm, lambda a, b: blocked(a[:, 1:], b[1:]), dtype)


def test_half_precision_inside_an_fp32_kernel_is_wrong():
    def make():
        return torch.randn(40, 512), torch.randn(512, 24)

    assert "error" in objection(make, torch.mm, lambda a, b: a.half().float() @ b.half().float())


def test_a_fault_among_small_values_is_not_hidden_by_a_large_one():
    def make():
        x = torch.randn(100_000)
        x[0] = 100
        return [x]

    assert "typical error" in objection(make, lambda x: x * 2, lambda x: x * 2 + 0.25, "bf16")


def test_infinities_nones_and_integers():
    def reference(x):
        return x.clamp(min=0).log(), None, x.argmax(0)

    def make():
        return [torch.randn(2, 1 << 20)]

    assert objection(make, reference, reference) is None
    assert "NaN or infinite" in objection(make, reference, lambda x: (x.abs().log(), None, x.argmax(0)))
    assert "output 2" in objection(make, reference, lambda x: (reference(x)[0], None, x.argmin(0)))
    assert "output 2 is NoneType" in objection(make, reference, lambda x: (reference(x)[0], None, None))
    assert "gave 1 outputs" in objection(make, reference, lambda x: reference(x)[0])


@pytest.mark.parametrize("reference", [lambda x, y: x.add_(y), lambda x, y: x + y, lambda x, y: (x.add_(y), None)[1]])
def test_arguments_updated_in_place_are_outputs_and_start_fresh(reference):
    def judge(launch):
        return objection(lambda: torch.randn(2, 64).unbind(), reference, launch, "bf16", mutates=(0,))

    assert judge(lambda x, y: x.add_(y)) is None
    assert judge(lambda x, y: (x.add_(y), None)[1]) is None
    assert "error" in judge(lambda x, y: None)
    assert "changed argument 1" in judge(lambda x, y: (x.add_(y), y.zero_())[0])


def test_a_kernels_own_comparison_replaces_the_usual_one():
    def judge(tolerance):
        def compare(actual, expected):
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)

        return objection(lambda: [torch.randn(64)], lambda x: x * 2, lambda x: x * 2.02, compare=compare)

    assert judge(0.1) is None
    assert "not close" in judge(0.001)


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("before_the_start", "4 bytes before the start of a tensor"),
        ("past_the_input", "4 bytes after the end of argument 0"),
        ("past_the_workspace", "4 bytes after the end of a tensor"),
    ],
)
def test_every_buffer_is_guarded(fault, where):
    with pytest.raises(Failure, match=where) as caught:
        workload(faulty.double, faulty.double.problem({})).check(faulty.config(fault), lambda: None)
    assert caught.value.fatal


@pytest.mark.parametrize("guarded", [False, True])
def test_copies_keep_strides_gaps_offsets_and_sharing(guarded):
    fused = torch.randn(6, 64)
    args = (fused[:, 3:32:2], [fused[:, 32:].T], torch.randn(()).expand(4, 5), torch.empty(0, 3), None, 1e-6)
    q, (k,), expanded, empty, *rest = Copy(args, (), guarded).args
    for ours, theirs in ((q, args[0]), (k, args[1][0]), (expanded, args[2]), (empty, args[3])):
        assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
        assert ours.data_ptr() % 64 == theirs.data_ptr() % 64
        assert torch.equal(ours, theirs)
    assert q.untyped_storage().data_ptr() == k.untyped_storage().data_ptr() != fused.data_ptr()
    assert rest == [None, 1e-6]


def test_new_tensors_start_as_nan_and_look_ordinary():
    like = torch.randn(3, 5, dtype=torch.bfloat16).T
    with GuardedAllocations():
        made = [torch.empty_like(like), like.new_empty_strided((5, 3), (1, 5)), torch.empty(5, 3)]
        zeros, grown = torch.zeros(3), torch.add(like, 1, out=like.new_empty(0))
    assert all(t.isnan().all() and t.data_ptr() % 64 == t.storage_offset() == 0 for t in made)
    assert [t.stride() for t in made] == [(1, 5), (1, 5), (3, 1)]
    assert zeros.tolist() == [0, 0, 0]
    assert torch.equal(grown, like + 1)


def test_bits_are_compared_not_values():
    x = torch.tensor([[math.nan, 0.0, 1.0]] * 3, dtype=torch.bfloat16)
    assert same_bits(x, x.T.contiguous().T)
    assert same_bits(x[1:], x[:2])
    assert not same_bits(x, x * torch.tensor([1, -1, 1], dtype=torch.bfloat16))


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_pytorchs_candidates_pass_in_every_kernel(name, dtype):
    kernel = find_kernel(name)
    sizes = {a.name: 64 for a in kernel.axes if a.role == "size" and a.default > 64}
    passes = [{"pass": each} for a in kernel.axes if a.name == "pass" for each in a.choices] or [{}]
    for problem in (kernel.problem({**sizes, "dtype": dtype, **each}) for each in passes):
        held = workload(kernel, problem)
        for config in kernel.baselines(problem, describe_device(CPU)):
            assert held.check(config, lambda: None).repeatable


@pytest.mark.parametrize("compare", [None, torch.testing.assert_close])
def test_the_estimate_covers_the_real_peak(compare):
    def attend(problem, x):
        return (x @ x.T).softmax(-1) @ x

    kernel = replace(
        faulty.double,
        make_inputs=lambda problem, device: (torch.randn(problem["size"], 8, device=device),),
        reference=attend,
        compare=compare,
    )
    problem = kernel.problem({"size": 3000})
    with Allocations() as seen:
        workload(kernel, problem)
    assert seen.peak <= memory_needed(kernel, problem, 1) <= 1.5 * seen.peak
