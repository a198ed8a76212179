"""`@fk.autotune` on Triton kernels: values in the interpreter, and the launch path for real targets."""

import pytest
import torch

import fusetune_kernels as fk
from fusetune_core.errors import FusetuneWarning, InputError
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.dispatch import force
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


def a_pruner_may_return_new_configs_with_their_own_hooks():
    def own(configs, named, **keywords):
        return [
            triton.Config({"BLOCK": len(named["x_ptr"]), "WIDE": tl.float32}, pre_hook=lambda a: a["total_ptr"].zero_())
        ]

    _, add = accumulator(prune_configs_by={"early_config_prune": own}, pre_hook=print, post_hook=print, rep=1)
    for n in (16, 8, 8):  # the first is in the list, without the hook
        total = torch.full((n,), 1000.0)
        assert add(total, torch.ones(n)) == n
        assert total.tolist() == [1] * n


def a_pruner_may_change_a_config_in_place():
    def shrink(configs, named, **keywords):
        configs[0].kwargs["BLOCK"] = len(named["x_ptr"])
        return configs[:1]

    _, add = accumulator(prune_configs_by={"early_config_prune": shrink})
    assert [add(torch.ones(n), torch.ones(n)) for n in (4, 8, 4)] == [4, 8, 4]


def copier(key, axes, below=lambda kernel: kernel):
    configs = [triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})]

    @triton.jit
    def copy(index, source, out, tag, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, 8), tl.load(source + tl.arange(0, 8)))

    return fk.autotune(configs, key, axes=axes, make_inputs=print, reference=print, call=print)(below(copy))


def a_key_may_hold_whatever_triton_allows():
    x, out = torch.randn(8), torch.empty(8)
    kernel = copier(["tag", "index"], {"tag": 1, "index": False})
    with fk.trace() as calls:
        for tag in (None, -1, 0, 2.5, float("inf"), (1, 2), True):
            kernel[(1,)](None, x, out, tag)
        kernel[(1,)](torch.zeros(1), x, out, 3)
    assert len({call.problem for call in calls}) == 8 and calls[-1].problem["index"] is True
    assert torch.equal(out, x) and kernel.best_config is kernel.configs[0]
    copier(["tag"], {"tag": 1}, triton.heuristics({"tag": lambda args: 7}))[(1,)](None, -x, out)
    assert torch.equal(out, -x)


def tensors_whose_memory_is_not_their_values_never_reach_it():
    kernel, out = copier([], {}), torch.ones(8)
    kernel[(1,)](None, torch._efficientzerotensor(8), out, 0)
    assert not out.any()
    with pytest.raises(InputError, match=r"source\.resolve_neg"):
        kernel[(1,)](None, torch.ones(8)._neg_view(), out, 0)


def a_descriptor_gives_the_dtype():
    from triton.tools.tensor_descriptor import TensorDescriptor

    @fk.autotune([triton.Config({})], [], axes={}, make_inputs=print, reference=print, call=print)
    @triton.jit
    def fill(index, target):
        target.store([tl.load(index)], tl.full((8,), 1, tl.float16))

    target = torch.zeros(16, dtype=torch.float16)
    with fk.trace() as calls:
        fill[(1,)](torch.tensor([8], dtype=torch.int32), TensorDescriptor.from_tensor(target, [8]))
    assert (calls[0].problem.dtype, target.sum()) == ("fp16", 8)


def the_description_is_callable_with_gradients_and_in_one_graph():
    kernel, (a, b) = find_kernel(MATMUL), (torch.randn(20, 20, requires_grad=True) for _ in range(2))
    on_a_gpu = force(lambda kernel, problem: kernel.default(problem, DEVICES["sm_90"]))
    with fk.trace() as calls, on_a_gpu:
        torch.compile(lambda a, b: kernel(a, b).sum(), backend="aot_eager", fullgraph=True)(a, b).backward()
    assert [(call.config.implementation, call.problem["m"]) for call in calls] == [("triton", 20)]
    torch.testing.assert_close(a.grad, b.sum(1).expand(20, 20))


@pytest.mark.parametrize(
    "case",
    [
        the_example_is_right_in_trials,
        calls_follow_the_table,
        trials_force_their_config,
        pruning_binds_calls_tables_and_trials,
        a_config_that_cannot_launch_gives_way_and_hooks_run,
        a_pruner_may_return_new_configs_with_their_own_hooks,
        a_pruner_may_change_a_config_in_place,
        a_key_may_hold_whatever_triton_allows,
        tensors_whose_memory_is_not_their_values_never_reach_it,
        a_descriptor_gives_the_dtype,
        the_description_is_callable_with_gradients_and_in_one_graph,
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
