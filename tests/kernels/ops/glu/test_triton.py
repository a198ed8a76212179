"""What can be shown about the Triton gated activations without a GPU: they compile, launch, and stay in bounds."""

import pytest
import torch

from fusetune.measure.check.expected import outputs_of
from fusetune_kernels.ops.glu.description import KERNEL
from support.implementations import HAS_GPU
from support.interpreter import traffic
from support.targets import CI_TARGETS, DEVICES, count_variants, launches, sample_space

pytest.importorskip("triton")

POINTS = [
    {"seq_len": 2**18, "intermediate_size": 14336},  # past 2³¹ elements
    {"pass": "backward", "activation": "gelu", "dtype": "fp32", "transpose": "0-1", "grad_layout": "expanded"},
    {"seq_len": 1, "intermediate_size": 1, "activation": "gelu-tanh", "dtype": "fp16", "pass": "backward"},
]


@pytest.mark.parametrize("arch", [a if a == "sm_90" else pytest.param(a, marks=pytest.mark.full) for a in CI_TARGETS])
@pytest.mark.parametrize("point", POINTS)
def test_sampled_configs_compile_and_launch(arch, point):
    problem = KERNEL.problem(point)
    for params in sample_space("glu", point, DEVICES[arch], "triton", 2, seed=arch):
        first, kept = launches("glu", point, arch, params, calls=2)
        assert first == kept
        assert first.grid[1:] == (1, 1)
        assert first.grid[0] * params["rows"] * params["block"] >= problem["seq_len"] * problem["intermediate_size"]


def test_a_thousand_lengths_compile_once():
    assert count_variants("glu", [{"seq_len": n} for n in range(2, 1002)]) == 1


@pytest.mark.skipif(HAS_GPU, reason="addresses are seen only in the interpreter")
@pytest.mark.parametrize("pass_", ["forward", "backward"])
@pytest.mark.parametrize("transpose", ["none", "halves", "0-1", "strided"])
def test_it_moves_the_least_bytes(transpose, pass_):
    problem = KERNEL.problem({"seq_len": 19, "intermediate_size": 70, "transpose": transpose, "pass": pass_})
    args = KERNEL.make_inputs(problem, torch.device("cpu"))
    with traffic() as seen:
        outputs = outputs_of(KERNEL.prepare(problem, KERNEL.default(problem, DEVICES["sm_90"]), *args)(*args), ())
    assert seen.stray(*outputs, *(arg for arg in args if isinstance(arg, torch.Tensor))) == 0
    assert seen.moved_bytes() == KERNEL.bytes(problem)
