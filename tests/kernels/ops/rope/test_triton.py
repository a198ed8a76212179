"""What can be shown about the Triton RoPE without a GPU: it compiles, launches, and stays in bounds."""

import pytest
import torch

from fusetune.measure.check.expected import outputs_of
from fusetune_kernels.ops.rope.description import KERNEL
from support.implementations import HAS_GPU
from support.interpreter import traffic
from support.targets import CI_TARGETS, DEVICES, count_variants, launches, sample_space

pytest.importorskip("triton")
interpreted = pytest.mark.skipif(HAS_GPU, reason="addresses are seen only in the interpreter")

POINTS = [
    {"batch": 2, "heads": 64},
    {"dtype": "fp32", "batch": 2, "head_dim": 256, "rotary_fraction": 0.5, "transpose": "2-3", "variant": "cached"},
    {"dtype": "fp16", "pass": "backward", "grad_layout": "expanded", "variant": "packed", "positions": "offsets"},
    {"seq_len": 1, "heads": 1, "head_dim": 80, "rotary_fraction": 0.25, "pairs": "interleaved"},
]


@pytest.mark.parametrize("arch", CI_TARGETS)
@pytest.mark.parametrize("point", POINTS)
def test_sampled_configs_compile_and_launch(arch, point):
    problem = KERNEL.problem(point)
    for params in sample_space("rope", point, DEVICES[arch], "triton", 2, seed=arch):
        first, kept = launches("rope", point, arch, params, calls=2)
        assert first == kept
        assert first.grid[1:] == (1, 1)
        covered = first.grid[0] * params["tokens"] * params["heads"] * params["steps"]
        assert covered >= problem["seq_len"] * problem["batch"] * problem["heads"]


@pytest.mark.parametrize("point", POINTS[:2])
@pytest.mark.full
def test_the_largest_tiles_fit_the_smallest_shared_memory(point):
    space = sample_space("rope", point, DEVICES["gfx942"], "triton", 10_000)
    for stages in (1, 3):
        params = max((c for c in space if c["stages"] == stages), key=lambda c: (c["tokens"] * c["heads"], c["tokens"]))
        for arch in ("gfx942", "sm_80"):
            assert launches("rope", point, arch, params)[0].shared <= 65536


def test_a_thousand_lengths_compile_once_for_a_config():
    params = KERNEL.default(KERNEL.problem({}), DEVICES["sm_90"]).params
    points = [{"seq_len": n, "batch": 2, "transpose": "0-1", "variant": "cached"} for n in range(2, 1002)]
    assert count_variants("rope", points, params) == 1


def run(point, change=lambda args: args):
    problem = KERNEL.problem(point)
    args = change(KERNEL.make_inputs(problem, torch.device("cpu")))
    with traffic() as seen:
        out = KERNEL.prepare(problem, KERNEL.default(problem, DEVICES["sm_90"]), *args)(*args)
    assert seen.stray(*outputs_of(out, ()), *(arg for arg in args if isinstance(arg, torch.Tensor))) == 0
    return problem, args, seen


@interpreted
@pytest.mark.parametrize("transpose", ["none", "0-1", "2-3"])
def test_it_moves_the_least_bytes(transpose):
    point = {"seq_len": 3, "batch": 2, "heads": 12, "head_dim": 96, "rotary_fraction": 0.5, "transpose": transpose}
    problem, args, seen = run(point)
    assert seen.moved_bytes(args[1]) == KERNEL.bytes(problem)


@interpreted
@pytest.mark.parametrize("ends", [[0, 900, 4], [-7, 3, 2**31 - 1], [5, 5, 5]])
def test_bad_cu_seqlens_and_offsets_stay_in_bounds(ends):
    bad = torch.tensor(ends, dtype=torch.int32), torch.tensor([-50, 10**9])
    _, _, seen = run({"variant": "packed", "seq_len": 6, "heads": 2}, lambda args: (*args[:3], *bad, args[5]))
    assert seen.stores


@interpreted
@pytest.mark.parametrize("key_heads", [2, 40])
def test_q_and_k_share_their_angles_and_stay_in_bounds(key_heads):
    problem, args, seen = run({"seq_len": 3, "batch": 2, "heads": 12, "key_heads": key_heads, "head_dim": 96})
    assert seen.moved_bytes(args[1]) == KERNEL.bytes(problem)
