"""Sizes and strides that are multiples of 8 but not of 16 get wide accesses, and any others stay right."""

import re

import pytest
import torch

from fusetune.measure.check.expected import Expected, outputs_of
from fusetune_kernels.registry import find_kernel
from support.targets import inspect, joint_usage

pytest.importorskip("triton")

WIDE = {"hidden_size": 4104}
# Each goes to sm_90 in CI, and to the other two with `-m full`.
SHAPES = [
    ("layer_norm", WIDE, 128),
    ("rms_norm", WIDE | {"residual": True, "batch": 3, "transpose": "0-1"}, 128),
    ("rms_norm", WIDE | {"residual": True, "pass": "backward"}, 128),
    ("layer_norm", {"hidden_size": 16392, "pass": "backward"}, 128),
    ("rms_norm", {"hidden_size": 1001, "batch": 8, "transpose": "1-2", "weight": "none"}, None),
    ("rope", {"head_dim": 72, "heads": 3}, 64),
    ("rope", {"head_dim": 40, "variant": "cached", "pass": "backward"}, 64),
    ("rope", {"head_dim": 72, "pairs": "interleaved"}, 128),
    ("rope", {"heads": 24, "transpose": "2-3"}, 128),
    ("kronecker", {"dtype": "bf16", "rows": 4104, "columns": 4104}, 128),
]


@pytest.mark.parametrize("arch", ["sm_90", *(pytest.param(a, marks=pytest.mark.full) for a in ("sm_80", "sm_100"))])
@pytest.mark.parametrize(("name", "point", "bits"), SHAPES, ids=str)
def test_multiples_of_eight_get_wide_accesses(name, point, bits, arch):
    for launched in inspect(name, point, arch):
        assert not re.search(r"ld\.global\S*\.b16", launched.assembly), launched.name
        assert launched.usage.spill_bytes == 0
        assert name != "kronecker" or "cp.async.cg" in launched.assembly
    usage = joint_usage(name, point, arch)
    assert (usage.load_bits, usage.store_bits) == ((bits, bits) if bits else (128, 16))  # odd rows are written narrowly


def test_the_report_shows_narrow_rows_beside_a_wide_weight():
    assert joint_usage("layer_norm", {"transpose": "strided", "pass": "backward"}, "sm_90").load_bits == 16


def with_gaps(tensor, gaps):
    """The same values in the same order of axes, each axis with `gaps` more elements between its steps."""
    strides, step = [0] * tensor.dim(), 1
    for axis, gap in zip(sorted(range(tensor.dim()), key=tensor.stride), gaps, strict=False):
        strides[axis], step = step, step * tensor.shape[axis] + gap
    return tensor.new_full((step,), torch.nan).as_strided(tensor.shape, strides).copy_(tensor)


ROWS = {"seq_len": 8, "batch": 2, "hidden_size": 24}
HEADS = {"seq_len": 2, "batch": 2, "heads": 8, "head_dim": 24, "variant": "cached"}


@pytest.mark.parametrize("under", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("rms_norm", ROWS | {"residual": True}),
        ("rms_norm", ROWS | {"residual": True, "pass": "backward"}),
        ("layer_norm", ROWS | {"pass": "backward", "transpose": "0-2", "grad_layout": "0-2"}),
        ("rope", HEADS),
        ("rope", HEADS | {"transpose": "2-3"}),
        ("rope", HEADS | {"key_heads": 4}),
        ("glu", {"seq_len": 8, "intermediate_size": 24, "pass": "backward"}),
        ("glu", {"seq_len": 8, "intermediate_size": 24, "transpose": "0-1"}),
        ("kronecker", {"rows": 24, "columns": 40}),
        ("kronecker", {"rows": 24, "columns": 40, "transpose": "0-1"}),
    ],
    ids=str,
)
def test_no_stride_is_taken_for_a_multiple_that_it_is_not(under, name, point):
    """A false hint rounds the stride down, so the interpreter sees it. Each tensor in turn is the misaligned one."""
    kernel = find_kernel(name)
    problem = kernel.problem(point | {"dtype": "fp32"})
    made = kernel.make_inputs(problem, under.device)
    expected = Expected(kernel, problem, made)
    for at in (at for at, arg in enumerate(made) if isinstance(arg, torch.Tensor) and arg.dim() > 1):
        if (at, problem.pass_) == (5, "backward"):
            continue  # a norm's statistics are always contiguous
        for gaps in ((4, 0, 0, 0), (0, 2, 0, 0), (0, 0, 1, 0))[: made[at].dim() - 1]:
            args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in made]
            args[at] = with_gaps(args[at], gaps)
            result = kernel.prepare(problem, under.default(kernel, problem), *args)(*args)
            assert expected.objection(outputs_of(result, [args[i] for i in kernel.mutates])) is None, (at, gaps)
