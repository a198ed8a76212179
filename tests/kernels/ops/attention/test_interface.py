"""Attention's contracts that do not depend on the implementation: errors, compilation, and its description."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from fusetune_core.types import Config, Device
from fusetune_kernels.ops.attention.description import KERNEL
from fusetune_kernels.runtime.devices import describe_device
from support.attention import plain_attention, random_inputs, with_gradients
from support.targets import DEVICES

CPU = torch.device("cpu")
PASSES = "forward", "backward"
ENDS = torch.tensor([0, 2, 4], dtype=torch.int32)


def ones(*shape, **options):
    return torch.ones(shape, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": ones(1, 4, 5, 8)}, "q has 5 heads, which is not a multiple of the 2 heads"),
        ({"v": ones(1, 4, 3, 8)}, "k has 2 heads but v has 3"),
        ({"v": ones(1, 7, 2, 8)}, "k has 4 positions but v has 7"),
        ({"k": ones(1, 4, 2, 16)}, "one head size above 0, not 8 and 16"),
        ({"k": ones(3, 4, 2, 8)}, "one batch size, not 1, 3 and 1"),
        ({"k": ones(1, 4, 2, 8).half()}, "not torch.float32, torch.float16 and torch.float32"),
        ({name: ones(1, 4, 2, 8).long() for name in "qkv"}, "floating-point dtype, not torch.int64"),
        ({"v": ones(1, 4, 2, 8, device="meta")}, "v is on meta but q is on cpu"),
        ({"q": ones(4, 4, 8)}, r"q must be \(batch, seq, heads, dim\), not \(4, 4, 8\)"),
        ({"scale": math.nan}, "scale must be a finite number, not nan"),
        ({"scale": torch.tensor(1.0)}, "scale must be a finite number"),
        *(({"window": bad}, "window must be a whole number above 0") for bad in (0, -3, 2.0, True, (2, 0), ENDS[1])),
        ({"key_padding_mask": ones(1, 4)}, "must hold bools or integers, 1 for a real key, not torch.float32"),
        ({"key_padding_mask": ones(1, 5).bool()}, r"must be \(batch, keys\), \(1, 4\), not \(1, 5\)"),
        ({"key_padding_mask": ones(1, 4, device="meta").bool()}, "key_padding_mask is on meta but q is on cpu"),
        ({"cu_seqlens_k": ENDS}, "cu_seqlens_k needs cu_seqlens"),
        ({"cu_seqlens": ENDS.float()}, "cu_seqlens must be a vector of int32 or int64"),
        ({"cu_seqlens": ENDS + 1}, r"rise from 0 to at most the 4 tokens, not \[1, 3, 5\]"),
        ({"cu_seqlens": ENDS, "cu_seqlens_k": torch.tensor([0, 3, 2])}, r"cu_seqlens_k must rise .* \[0, 3, 2\]"),
        ({"cu_seqlens": ENDS, "cu_seqlens_k": ENDS[:2]}, "cu_seqlens has 3 entries but cu_seqlens_k has 2"),
        ({"cu_seqlens": ENDS, "q": ones(1, 6, 4, 8)}, "q has 6 tokens but k has 4"),
        ({"cu_seqlens": ENDS} | {name: ones(2, 4, 2, 8) for name in "qkv"}, "have a batch of 1"),
    ],
)
def test_bad_input_is_named_even_after_a_good_call(changes, message):
    good = {"q": ones(1, 4, 4, 8), "k": ones(1, 4, 2, 8), "v": ones(1, 4, 2, 8)}
    fk.flash_attention(**good)
    fk.flash_attention(**good, cu_seqlens=ENDS)
    fk.flash_attention(**good, window=2)
    fk.flash_attention(**good, key_padding_mask=ones(1, 4).bool())
    with pytest.raises(InputError, match=message):
        fk.flash_attention(**good | changes)


def test_arguments_must_be_tensors():
    with pytest.raises(TypeError, match="cu_seqlens must be a tensor, not list"):
        fk.flash_attention(*[ones(4, 2, 8)] * 3, cu_seqlens=[0, 4])


def test_fp64_and_torch_func_go_to_pytorch():
    inputs = random_inputs(1, 3, 4, 2, 1, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        partial(fk.flash_attention, causal=True, return_lse=True), inputs, check_forward_ad=True, fast_mode=True
    )
    stacked = [torch.randn(3, *t.shape) for t in inputs]
    per_sample = torch.func.vmap(torch.func.grad(lambda *qkv: fk.flash_attention(*qkv, causal=True).square().sum()))
    q, k, v = (t[:, 0].requires_grad_() for t in stacked)
    assert_close(
        per_sample(*stacked)[:, 0], torch.autograd.grad(plain_attention(q, k, v, True)[0].square().sum(), q)[0]
    )


@pytest.mark.parametrize("ends", [None, ENDS])
def test_opcheck(ends):
    args = *random_inputs(1, 5, 6, 4, 2, 16, 32, requires_grad=True), ends, ends, True, None
    torch.library.opcheck(torch.ops.fusetune.attention.default, args)
    with torch.no_grad():
        out, lse = torch.ops.fusetune.attention(*args)
    plain = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
    torch.library.opcheck(torch.ops.fusetune.attention_backward.default, (*plain, out, lse, out.flip(1), lse.flip(1)))


def test_200_lengths_make_at_most_two_graphs():
    def attend(q, k, v):
        return fk.flash_attention(q, k, v, causal=True, scale=0.2, return_lse=True)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for length in range(2, 202):
        inputs = random_inputs(1, length, length + 3, 2, 1, 16, 16)
        with fk.trace() as calls:
            results = with_gradients(compiled, inputs, inputs[0])
        assert [(call.problem.pass_, call.problem["seq_len"]) for call in calls] == [(p, length) for p in PASSES]
    assert counter.frame_count <= 2
    assert_close(results, with_gradients(attend, inputs, inputs[0]))


@pytest.mark.parametrize("pass_", PASSES)
def test_a_problem_is_that_of_its_own_inputs(pass_):
    layouts = KERNEL.axis("transpose").choices
    for queries, batch, transpose, kv, packed in itertools.product(
        (1, 6), (1, 3), layouts, ("same", "none", "1-2"), (False, True)
    ):
        problem = KERNEL.problem(
            {"pass": pass_, "seq_len": queries, "kv_len": 9, "batch": batch, "heads": 4, "kv_heads": batch % 3 + 1}
            | {"transpose": transpose, "kv_transpose": kv, "grad_layout": "dense" if packed else "expanded"}
            | {"causal": True, "packed": packed, "lse_grad": packed}
        )
        assert KERNEL.problem_for(*KERNEL.make_inputs(problem, torch.device("meta"))) == problem
        assert KERNEL.problem(problem.axes) == problem


def test_real_calls_round_trip():
    q, k, v = torch.randn(2, 7, 8, 16, requires_grad=True).split((4, 2, 2), 2)
    cache = torch.randn(2, 2, 64, 16).transpose(1, 2)[:, :9]
    with fk.trace() as calls:
        fk.flash_attention(q, k, v, causal=True).sum().backward()
        fk.flash_attention(q[:, :1], cache, cache, causal=True)
        fk.flash_attention(q[0], k[0], v[0], cu_seqlens=ENDS)
    assert [call.config.implementation for call in calls] == ["numba"] * 4
    assert (calls[1].problem["grad_layout"], calls[2].problem["kv_transpose"]) == ("expanded", "1-2")
    for call in calls:
        assert KERNEL.problem_for(*KERNEL.make_inputs(call.problem, CPU)) == call.problem


def test_one_length_means_self_attention():
    problem = KERNEL.problem({"seq_len": 100, "heads": 6, "head_dim": 80})
    assert (problem["kv_len"], problem["kv_heads"], problem["value_dim"]) == (100, 6, 80)
    with pytest.raises(InputError, match="they are 6 and 4"):
        KERNEL.problem({"heads": 6, "kv_heads": 4})


@pytest.mark.parametrize(("queries", "keys", "scores"), [(5, 2, 3), (2, 5, 9), (4, 4, 10)])
def test_flops_count_the_visible_scores(queries, keys, scores):
    point = {"seq_len": queries, "kv_len": keys, "heads": 1, "head_dim": 16, "value_dim": 4, "causal": True}
    assert KERNEL.flops(KERNEL.problem(point)) == 2 * scores * 20


def test_from_model():
    (sweep,) = KERNEL.from_model({"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576})
    assert sweep == {"heads": [9], "kv_heads": [3], "head_dim": [64], "value_dim": [64], "causal": [True]}
    assert KERNEL.from_model({"hidden_size": 576}) == []


def test_every_default_is_in_its_space():
    small_cards = [Device("cuda", arch, arch, 40) for arch in ("sm_75", "sm_89", "gfx1100")]
    devices = [*DEVICES.values(), *small_cards, *(Device("cpu", "any", "any", units) for units in (1, 6, 64))]
    axes = {
        "dtype": ("fp32", "bf16"), "pass": PASSES, "seq_len": (1, 40, 5000), "kv_len": (3, 5000), "kv_heads": (1, 32),
        "head_dim": (16, 72, 256, 1024), "value_dim": (16, 512),
    }  # fmt: skip
    for values, device in itertools.product(itertools.product(*axes.values()), devices):
        problem = KERNEL.problem(dict(zip(axes, values, strict=True)))
        default = KERNEL.default(problem, device)
        assert default.implementation != "torch"
        assert KERNEL.accepts(problem, device, default), (problem, device, default)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (40, 24), (24, 40)])
def test_pytorchs_gpu_backends_are_called_as_their_schemas_say(pass_, queries, keys):
    """On the meta device, which checks arguments and shapes but computes no values."""
    point = {"pass": pass_, "seq_len": queries, "kv_len": keys, "heads": 4, "kv_heads": 2, "causal": True}
    problem = KERNEL.problem(point)
    args = KERNEL.make_inputs(problem, torch.device("meta"))
    configs = KERNEL.baselines(problem, DEVICES["sm_90"])
    assert {config.params["backend"] for config in configs} >= {"flash", "efficient", "math"}
    forms = [[(t.shape, t.dtype, t.is_contiguous()) for t in KERNEL.prepare(problem, c, *args)(*args)] for c in configs]
    assert all(form == forms[-1] for form in forms)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("implementation", ["numba", "math"])
def test_memory_is_linear_in_length(pass_, implementation):
    sizes = []
    for length in (512, 2048):
        problem = KERNEL.problem({"pass": pass_, "seq_len": length, "heads": 1, "head_dim": 16})
        args, own = KERNEL.make_inputs(problem, CPU), KERNEL.default(problem, describe_device(CPU))
        config = own if implementation == "numba" else Config.of("torch", {"backend": "math"})
        with LargestTensor() as largest:
            KERNEL.prepare(problem, config, *args)(*args)
        sizes.append(largest.size)
    assert 0 < sizes[1] <= 4 * sizes[0]
