"""What can be shown about the Triton norms without a GPU: they launch, and what memory they touch."""

import numpy as np
import pytest
import torch

from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel
from support.implementations import HAS_GPU
from support.interpreter import traffic
from support.targets import CI_TARGETS, DEVICES, count_variants, launches, sample_space

pytest.importorskip("triton")
interpreted = pytest.mark.skipif(HAS_GPU, reason="addresses are seen only in the interpreter")
both_passes = pytest.mark.parametrize("pass_", ["forward", "backward"])


@pytest.mark.parametrize("arch", CI_TARGETS)
@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("rms_norm", {"hidden_size": 1000, "rounding": "gemma", "residual": True, "transpose": "1-2", "batch": 2}),
        ("rms_norm", {"hidden_size": 1, "seq_len": 1, "pass": "backward", "weight": "none", "dtype": "fp32"}),
        ("layer_norm", {"hidden_size": 600, "pass": "backward", "grad_layout": "expanded", "dtype": "fp16"}),
    ],
)
def test_sampled_configs_compile_and_launch(arch, name, point):
    for params in sample_space(name, point, DEVICES[arch], "triton", 1, seed=arch):
        launched = launches(name, point, arch, params, calls=2)
        assert launched[: len(launched) // 2] == launched[len(launched) // 2 :]
        assert {each.grid[1:] for each in launched} == {(1, 1)}


@both_passes
def test_the_largest_tile_fits_the_smallest_shared_memory(pass_):
    point = {"pass": pass_, "dtype": "fp32", "transpose": "0-2", "hidden_size": 256}
    space = [c for c in sample_space("layer_norm", point, DEVICES["gfx942"], "triton", 10_000) if not c["copy"]]
    params = max(space, key=lambda c: (c["rows"] * c["block"], c["block"], c["warps"], c.get("programs")))
    assert max(each.shared for each in launches("layer_norm", point, "gfx942", params)) <= 65536


@both_passes
def test_a_thousand_lengths_compile_each_kernel_once(pass_):
    points = [{"pass": pass_, "seq_len": n, "batch": 1 + n % 3, "hidden_size": 768} for n in range(1, 1001)]
    assert count_variants("layer_norm", points) == (1 if pass_ == "forward" else 2)


def run(name, point, params):
    kernel = find_kernel(name)
    problem = kernel.problem(point)
    args = kernel.make_inputs(problem, torch.device("cpu"))
    config = Config.of("triton", kernel.default(problem, DEVICES["sm_90"]).params | params)
    made, new_empty = [], torch.Tensor.new_empty

    def remembering(like, shape, **options):
        new = new_empty(like, shape, **options)
        made.extend([new] if new.numel() else [])  # the interpreter makes an empty one for each argument
        return new

    with pytest.MonkeyPatch.context() as patch, traffic() as seen:
        patch.setattr(torch.Tensor, "new_empty", remembering)
        kernel.prepare(problem, config, *args)(*args)
    assert seen.stray(*made, *(arg for arg in args if isinstance(arg, torch.Tensor))) == 0
    stored = np.concatenate([at for at, _ in seen.stores])
    assert len(np.unique(stored)) == len(stored) == sum(each.numel() for each in made)
    return seen.moved_bytes(args[1]) if args[2] is None else seen.moved_bytes(*args[1:3]), kernel.bytes(problem)


@interpreted
@pytest.mark.parametrize("transpose", ["none", "0-1", "1-2", "0-2"])
@pytest.mark.parametrize(("name", "options"), [("rms_norm", {"residual": True}), ("layer_norm", {"training": True})])
def test_forward_moves_the_least_bytes(name, options, transpose):
    moved, least = run(name, {"seq_len": 5, "batch": 3, "hidden_size": 200, "transpose": transpose} | options, {})
    assert moved == least


@interpreted
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_backward_moves_within_five_percent_of_the_least_bytes(name):
    """The extra bytes are each program's sums, so one program is given its share of the rows of a typical call."""
    kernel = find_kernel(name)
    typical = kernel.default(kernel.problem({"pass": "backward", "seq_len": 16384}), DEVICES["sm_90"]).params
    point = {"pass": "backward", "seq_len": 16384 // typical["programs"], "hidden_size": 200}
    moved, least = run(name, point, {"programs": 1})
    assert least < moved <= 1.05 * least


@interpreted
@both_passes
def test_rows_wider_than_a_tile_stay_in_bounds(pass_):
    moved, least = run("layer_norm", {"pass": pass_, "seq_len": 3, "hidden_size": 150}, {"block": 64, "rows": 2})
    assert moved > least


@interpreted
def test_a_wide_row_in_one_block_is_read_once():
    point = {"pass": "backward", "seq_len": 2, "hidden_size": 8200, "frozen": True}
    (whole, least), (split, _) = (run("rms_norm", point, params) for params in ({}, {"block": 4096}))
    assert whole == least
    assert split > 1.5 * least  # five tensors for three, and the weight


@interpreted
def test_stages_change_no_traffic():
    point, params = {"pass": "backward", "seq_len": 7, "hidden_size": 100}, {"rows": 2, "programs": 3}
    assert run("layer_norm", point, params | {"stages": 3}) == run("layer_norm", point, params)
