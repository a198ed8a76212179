"""The forward pass that saves statistics is a problem of its own, which sweeps plan and check."""

from collections import Counter

import pytest
import torch

import fusetune_kernels as fk
from fusetune.measure.check.expected import Expected
from fusetune.plan.grids import expand, locate
from fusetune.plan.inputs import ModelConfig
from fusetune.plan.models import model_grids
from fusetune.plan.presets import presets_of
from fusetune.plan.recorded import plan_recorded
from fusetune_kernels.registry import find_kernel

both_norms = pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
STORED_OPTIONS = {"transpose", "grad_layout", "weight", "frozen"}


def problems_of_a_job(name):
    """Those of an inference call, and of a training step's two passes."""
    x, weight = torch.randn(6, 8), torch.randn(8, requires_grad=True)
    norm = fk.fused_rms_norm_fn if name == "rms_norm" else lambda x, weight: fk.fused_layer_norm(x, (8,), weight)
    with fk.trace() as calls:
        with torch.no_grad():
            norm(x, weight)
        norm(x, weight).sum().backward()
    return [call.problem for call in calls]


@both_norms
def test_only_the_training_forward_names_the_option(name):
    inference, training, backward = problems_of_a_job(name)
    stored = STORED_OPTIONS | ({"rounding", "residual"} if name == "rms_norm" else {"bias"})
    assert dict(inference.options).keys() == dict(backward.options).keys() == stored
    assert training.axes == inference.axes | {"training": True}
    assert find_kernel(name).problem(backward.axes | {"training": True}) == backward


@both_norms
def test_a_recorded_job_plans_all_three(name):
    problems = problems_of_a_job(name)
    plan = plan_recorded(Counter(problems), [locate(name)], {}, chosen=True)
    assert {job.problem for job in plan.jobs} == set(problems)


@both_norms
def test_presets_and_models_cover_the_forward_of_each_backward(name, tmp_path):
    config = {"hidden_size": 64, "rms_norm_eps" if name == "rms_norm" else "layer_norm_eps": 1e-5}
    found = locate(name)
    for grids in (*presets_of([found]).values(), model_grids(ModelConfig(tmp_path, config), [found])):
        planned = {job.problem for job in expand(grids)}
        backward = [problem for problem in planned if problem.pass_ == "backward"]
        assert backward
        assert {found.kernel.problem(p.axes | {"pass": "forward", "training": True}) for p in backward} <= planned


@both_norms
@pytest.mark.parametrize("transpose", ["none", "0-2", "expanded"])
def test_each_implementations_statistics_pass_a_sweeps_check(under, name, transpose):
    kernel = find_kernel(name)
    problem = kernel.problem({"seq_len": 20, "batch": 2, "hidden_size": 200, "training": True, "transpose": transpose})
    args = kernel.make_inputs(problem, under.device)
    outputs = kernel.prepare(problem, under.default(kernel, problem), *args)(*args)
    assert outputs[2].shape == (1 + (name == "layer_norm"), 40)
    assert Expected(kernel, problem, args).objection(outputs) is None


FAULTS = {
    "missing": lambda stats: None,
    "another row's": lambda stats: stats.roll(1, 1),
    "the deviation, not its reciprocal": lambda stats: torch.cat([stats[:-1], 1 / stats[-1:]]),
    "the first is zero": lambda stats: torch.cat([0 * stats[:1], stats[1:]]),
}


@both_norms
def test_wrong_statistics_fail_a_sweeps_check(name):
    kernel = find_kernel(name)
    problem = kernel.problem({"dtype": "bf16", "seq_len": 40, "hidden_size": 16384, "training": True})
    args = kernel.make_inputs(problem, torch.device("cpu"))
    expected, (out, total, stats) = Expected(kernel, problem, args), kernel.reference(problem, *args)
    for fault, spoil in FAULTS.items():
        assert "output 2" in str(expected.objection([out, total, spoil(stats)])), fault
