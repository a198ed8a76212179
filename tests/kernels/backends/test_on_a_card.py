"""The branches that only a GPU takes. Without one, meta tensors check the operators' arguments and results."""

import pytest
import torch
from torch.testing import assert_close

from fusetune.measure.check.expected import outputs_of
from fusetune.measure.check.tensors import Copy
from fusetune_kernels.registry import find_kernel
from support.implementations import HAS_GPU
from support.targets import DEVICES

SMALL_ATTENTION = {"seq_len": 40, "heads": 4, "head_dim": 64}
POINTS = [
    ("rope", {"seq_len": 40, "batch": 2, "heads": 4}),
    ("rope", {"seq_len": 40, "heads": 4, "variant": "packed"}),
    ("rms_norm", {"seq_len": 40, "hidden_size": 256, "residual": True}),
    ("rms_norm", {"seq_len": 40, "batch": 2, "hidden_size": 256, "weight": "none", "transpose": "0-1"}),
    ("layer_norm", {"seq_len": 40, "hidden_size": 256}),
    ("attention", SMALL_ATTENTION | {"causal": True}),
    ("attention", SMALL_ATTENTION | {"causal": True, "kv_len": 70, "kv_heads": 2, "transpose": "1-2"}),
    ("attention", SMALL_ATTENTION | {"causal": True, "kv_len": 24, "value_dim": 32, "dtype": "fp32"}),
    ("attention", SMALL_ATTENTION | {"causal": True, "packed": True, "batch": 3, "kv_len": 70, "kv_heads": 2}),
    ("attention", SMALL_ATTENTION | {"seq_len": 1, "kv_len": 70, "kv_heads": 2}),
    ("kronecker", {"rows": 40, "columns": 72}),
    ("glu", {"seq_len": 40, "intermediate_size": 264, "transpose": "halves"}),
    ("rope", {"seq_len": 40, "batch": 2, "heads": 4, "key_heads": 2}),
]
CASES = [(name, point | {"pass": each}) for name, point in POINTS for each in find_kernel(name).axis("pass").choices]


def forms(outputs):
    return [None if each is None else (each.shape, each.dtype) for each in outputs]


@pytest.mark.parametrize(
    ("name", "point"), [case for case in CASES if "norm" in case[0] or case[0] == "attention"], ids=str
)
def test_pytorchs_cuda_operators_are_called_as_their_schemas_ask(monkeypatch, name, point):
    kernel = find_kernel(name)
    problem = kernel.problem(point)
    real = kernel.make_inputs(problem, torch.device("cpu"))
    expected = forms(outputs_of(kernel.reference(problem, *real), ()))
    fused = [each for each in kernel.baselines(problem, DEVICES["sm_90"]) if each.params.get("backend") != "math"]
    assert fused
    args = kernel.make_inputs(problem, torch.device("meta"))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    for config in fused:
        outputs = outputs_of(kernel.prepare(problem, config, *args)(*args), ())
        assert forms(outputs) == expected, config
        assert all(each is None or each.is_contiguous() for each in outputs)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("name", "point"), CASES, ids=str)
@pytest.mark.parametrize("under", ["triton"], indirect=True)
def test_a_cuda_graph_captures_the_call(under, name, point):
    """Capture runs on a side stream and forbids waiting, so a kernel that ignored the stream would fail."""
    kernel = find_kernel(name)
    problem = kernel.problem(point)
    args = kernel.make_inputs(problem, under.device)
    launch, twin = kernel.prepare(problem, under.default(kernel, problem), *args), Copy(args, kernel.mutates).args
    expected = outputs_of(launch(*twin), [twin[at] for at in kernel.mutates])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = launch(*args)
    graph.replay()
    assert_close(outputs_of(result, [args[at] for at in kernel.mutates]), expected, rtol=0, atol=0)
