"""What can be shown about linear cross-entropy on a GPU without one: what it compiles to, and what it touches."""

import re

import pytest
import torch

from fusetune_core.types import Config
from fusetune_kernels.ops.cross_entropy.description import KERNEL
from support.implementations import HAS_GPU
from support.interpreter import traffic
from support.targets import DEVICES, count_variants, inspect, launches, sample_space

pytest.importorskip("triton")

GPT2 = {"tokens": 64, "hidden_size": 768, "vocab_size": 50257, "training": True}
OTHERS = [{"training": False}, {"dtype": "fp32"}, {"dtype": "fp16", "softcap": True, "smoothing": True}]


@pytest.mark.parametrize(
    ("point", "arch"),
    [
        *((GPT2, arch) for arch in DEVICES),
        *(
            pytest.param(GPT2 | other, arch, marks=() if i == j else pytest.mark.full)
            for i, other in enumerate(OTHERS)
            for j, arch in enumerate(DEVICES)
        ),
    ],
    ids=str,
)
def test_an_odd_vocabulary_has_wide_accesses_and_no_spills(point, arch):
    (launched,) = inspect("cross_entropy", point, arch)
    assert launched.grid == (64, 1, 1)
    assert launched.usage.spill_bytes == 0
    assert not re.search(r"\b(atom|red)\.global|_atomic_", launched.assembly)
    if arch != "gfx942":
        assert "ld.global.v4.b32" in launched.assembly
        assert ("st.global.v4.b32" in launched.assembly) == point["training"]


@pytest.mark.full
@pytest.mark.parametrize("arch", DEVICES)
def test_sampled_configs_compile_and_launch(arch):
    for params in sample_space("cross_entropy", GPT2, DEVICES[arch], "triton", 3, seed=arch):
        first, second = launches("cross_entropy", GPT2, arch, params, calls=2)
        assert first == second


def test_every_length_shares_one_compiled_kernel():
    assert count_variants("cross_entropy", [GPT2 | {"tokens": n} for n in range(1, 1001, 37)]) == 1


def test_a_target_out_of_range_reads_nothing_out_of_bounds_and_gives_nan(under):
    """A GPU's targets cannot be checked without waiting, so this calls the launch as a GPU's call does."""
    problem = KERNEL.problem({"dtype": "fp32", "tokens": 4, "hidden_size": 8, "vocab_size": 70})
    x, weight, _, _, _, options = KERNEL.make_inputs(problem, under.device)
    target = torch.tensor([69, 2**40, -(2**40), 70], device=under.device)
    args = x, weight, None, target, None, options._replace(reduction="none")
    losses = KERNEL.prepare(problem, under.default(KERNEL, problem), *args)(*args)[0]
    assert losses.isnan().tolist() == [False, True, True, True]


@pytest.mark.skipif(HAS_GPU, reason="addresses are seen only in the interpreter")
def test_rows_are_read_twice_and_written_once_within_their_buffer():
    problem = KERNEL.problem({"tokens": 3, "hidden_size": 8, "vocab_size": 300, "training": True})
    args = KERNEL.make_inputs(problem, torch.device("cpu"))
    launch = KERNEL.prepare(problem, Config.of("triton", {"chunk": 64, "block": 256, "warps": 1}), *args)
    logits = torch.randn(3, launch.stride).bfloat16()
    rest = torch.tensor([0, 150, 299]), torch.ones(3), torch.empty(3)
    with traffic() as seen:
        launch.rows(logits[:, :300], *rest)
    assert seen.stray(logits, *rest) == 0
    assert seen.moved_bytes() == 3 * logits.nbytes + sum(t.nbytes for t in rest) + 3 * logits.itemsize


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_products_with_fp32_results_are_called_as_their_schema_asks(monkeypatch, dtype):
    problem = KERNEL.problem({"dtype": dtype, "tokens": 100, "hidden_size": 8, "vocab_size": 70, "training": True})
    args = KERNEL.make_inputs(problem, torch.device("meta"))
    expected = KERNEL.outputs(*args)
    addmm, wide = torch.addmm, []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch, "addmm", lambda *a, **named: wide.append(named["out_dtype"]) or addmm(*a, **named))
    (config,) = KERNEL.baselines(problem, DEVICES["sm_90"])
    found = KERNEL.prepare(problem, config, *args)(*args)
    assert [(t.shape, t.dtype) for t in found[:3]] == [(t.shape, t.dtype) for t in expected[:3]]
    assert wide == [torch.float32] * (2 if dtype == "bf16" else 4)
