"""`@fk.autotune` on Triton kernels: values in the interpreter, and the launch path for real targets."""

import pytest
import torch

import fusetune_kernels as fk
from fusetune_core.errors import FusetuneWarning, InputError
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel
from support.targets import CI_TARGETS, DEVICES, launches, sample_space
from support.user_kernels import CPU, EXAMPLES, interpret, load_table

triton = pytest.importorskip("triton")
tl = triton.language

MATMUL = f"{EXAMPLES / 'triton_matmul.py'}:matmul_kernel"


def the_example_is_right_in_trials():
    kernel = find_kernel(MATMUL)
    for point in ({"m": 70, "n": 130, "k": 50, "dtype": "fp32"}, {"m": 600, "n": 65, "k": 64, "dtype": "fp16"}):
        problem = kernel.problem(point)
        a, b = kernel.make_inputs(problem, CPU)
        assert kernel.bytes(problem) == a.nbytes + b.nbytes + len(a) * point["n"] * a.element_size()
        assert kernel.flops(problem) == 2 * a.numel() * point["n"]
        for params in sample_space(MATMUL, point, DEVICES["sm_90"], "triton", 3):
            result = kernel.prepare(problem, Config.of("triton", params), a, b)(a, b)
            expected = kernel.reference(problem, a.double(), b.double()).to(a.dtype)
            torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-3)


def accumulator(configs=None, **options):
    """Adds x to total, and writes the block size that it was launched with."""

    def add(total, x):
        seen = torch.zeros(1, dtype=torch.int32)
        outer[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](seen, total, x, n=len(x))
        return seen.item()

    @fk.autotune(
        configs or [triton.Config({"BLOCK": block, "WIDE": tl.float32}) for block in (16, 64, 32)],
        ["n"],
        axes={"n": 100},
        make_inputs=lambda n, dtype, device: [torch.randn(n, dtype=dtype, device=device) for _ in range(2)],
        reference=lambda total, x: total.add_(x),
        call=add,
        **options,
    )
    @triton.jit
    def accumulate(seen_ptr, total_ptr, x_ptr, n, ONE: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(total_ptr + at, tl.load(x_ptr + at, at < n).to(WIDE) * ONE, at < n)
        tl.store(seen_ptr, BLOCK)

    outer = triton.heuristics({"ONE": lambda args: args["n"] // args["n"]})(accumulate)
    return accumulate.description, add


def block(size):
    return Config.of("triton", {"BLOCK": size, "WIDE": "fp32", "num_warps": 4, "num_stages": 3})


def launched(add, n):
    total, x = torch.ones(n), torch.randn(n)
    with fk.trace() as calls:
        size = add(total, x)
    assert torch.equal(total, 1 + x)
    assert [call.config for call in calls] == [block(size)]
    return size, calls[0].source


def calls_follow_the_table():
    kernel, add = accumulator(reset_to_zero=["total_ptr"])
    assert (kernel.mutates, kernel.repeatable) == ((0,), False)
    assert launched(add, 100) == (16, "default")
    load_table(kernel, {"n": 100}, block(64))
    assert [launched(add, n) for n in (100, 100, 150, 5)] == [(64, "exact")] * 2 + [(64, "nearest"), (16, "default")]
    load_table(kernel, {"n": 100}, block(128))
    assert launched(add, 100) == (16, "default")


def trials_force_their_config():
    kernel, add = accumulator(restore_value=["total_ptr"])
    assert (kernel.mutates, kernel.repeatable) == ((0,), True)
    problem = kernel.problem({})
    inputs = kernel.make_inputs(problem, CPU)
    assert [kernel.prepare(problem, block(size), *inputs)(*inputs) for size in (32, 64)] == [32, 64]
    assert launched(add, 100) == (16, "default")


def pruning_binds_calls_tables_and_trials():
    def divides(configs, named, **keywords):
        return [config for config in configs[::-1] if len(named["x_ptr"]) % config.kwargs["BLOCK"] == 0]

    kernel, add = accumulator(prune_configs_by={"early_config_prune": divides, "top_k": 1}, default=block(64).params)
    assert launched(add, 128) == (64, "default")
    load_table(kernel, {"n": 128}, block(64))
    assert [launched(add, n) for n in (192, 96)] == [(64, "nearest"), (32, "default")]
    problem = kernel.problem({"n": 96})
    inputs = kernel.make_inputs(problem, CPU)
    with pytest.raises(InputError, match="early_config_prune drops it"):
        kernel.prepare(problem, block(64), *inputs)(*inputs)


def a_config_that_cannot_launch_gives_way_and_hooks_run():
    hooked = []
    configs = [triton.Config({"BLOCK": size, "WIDE": tl.float32}, pre_hook=hooked.append) for size in (24, 32)]
    _, add = accumulator(configs)
    with pytest.warns(FusetuneWarning, match="BLOCK=24.*failed"):
        assert launched(add, 100) == (32, "default")
    assert launched(add, 100) == (32, "default")
    assert [(args["BLOCK"], args["n"]) for args in hooked] == [(24, 100), (32, 100), (32, 100)]


@pytest.mark.parametrize(
    "case",
    [
        the_example_is_right_in_trials,
        calls_follow_the_table,
        trials_force_their_config,
        pruning_binds_calls_tables_and_trials,
        a_config_that_cannot_launch_gives_way_and_hooks_run,
    ],
)
def test_in_the_interpreter(case):
    interpret(case)


@pytest.mark.parametrize("arch", CI_TARGETS)
def test_the_example_compiles_and_launches(arch):
    params = {"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8, "num_warps": 8, "num_stages": 3}
    first, second = launches(MATMUL, {"m": 1000, "n": 512, "k": 80}, arch, params, calls=2)
    (default,) = launches(MATMUL, {"m": 1024, "n": 512}, arch)
    assert first == second
    assert (first.grid, default.grid) == ((8 * 8, 1, 1), (16 * 8, 1, 1))
    assert first.arguments[:6] == (torch.bfloat16,) * 3 + (1000, 512, 80)
    assert {"sm_80": "mma.sync", "sm_90": "wgmma", "gfx942": "v_mfma"}[arch] in default.assembly
    if arch.startswith("sm"):
        assert ".reqntid 256" in first.assembly
        assert ".reqntid 128" in default.assembly


def test_both_decorators_at_once_are_refused():
    @triton.autotune([triton.Config({})], ["n"])
    @triton.jit
    def kernel(x, n):
        pass

    with pytest.raises(InputError, match=r"takes the place of @triton\.autotune"):
        fk.autotune([{}], ["n"], axes={"n": 1}, make_inputs=print, reference=print)(kernel)
    with pytest.raises(InputError, match="needs `call`"):
        fk.autotune([{}], ["n"], axes={"n": 1}, make_inputs=print, reference=print)(kernel.fn)
