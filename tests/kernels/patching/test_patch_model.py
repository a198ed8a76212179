"""`patch_model` on tiny random Hugging Face models, and on modules that only look like norms."""

import copy
import itertools
import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from fusetune_core.lookup import MAX_DISTANCE, distance
from fusetune_kernels.export import decompose
from fusetune_kernels.registry import BUILT_IN, find_kernel
from support.models import PACKED, PADDED, TOKENS, build, kernels, patched, same, same_step, step

LLAMA = {"rms_norm": 5, "rope": 2, "glu": 2, "attention": 1, "cross_entropy": 1}
SWAPS = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"rms_norm": 9},
    "gemma": LLAMA,
    "gemma2": LLAMA | {"rms_norm": 9, "attention": 0},
    "gemma3_text": LLAMA | {"rms_norm": 13},
    "phi3": LLAMA,
    "olmo2": LLAMA | {"rms_norm": 9, "rope": 0},
    "granite": LLAMA,
    "cohere": LLAMA | {"rms_norm": 0, "layer_norm": 3, "rope": 0},
    "mixtral": LLAMA,
    "deepseek_v3": LLAMA | {"rms_norm": 9, "rope": 0, "glu": 3},
    "gpt_oss": {"rms_norm": 5, "cross_entropy": 1},
    "gpt_neox": {"layer_norm": 5, "rope": 2, "attention": 1, "cross_entropy": 1},
    "gpt2": {"layer_norm": 5, "attention": 1, "cross_entropy": 1},
    "bert": {"layer_norm": 6, "attention": 1},
    "t5": {"glu": 4, "rms_norm": 12},
}


@pytest.mark.parametrize("family", SWAPS)
def test_the_report_is_true_and_the_results_are_kept(family):
    model, plain = build(family), build(family)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    report = fk.patch_model(model, loss=True)
    assert Counter(report.values()) == +Counter(SWAPS[family]), str(report)
    for inputs in ({}, PADDED) if family in ("bert", "t5") else ({}, PADDED, PACKED):
        assert same_step(model, plain, **inputs) == set(report.values())
    unlabelled = {"decoder_input_ids": TOKENS} if family == "t5" else {}
    with fk.trace() as calls:
        same(model(TOKENS, **unlabelled).logits, plain(TOKENS, **unlabelled).logits)
    made = Counter(call.problem.kernel for call in calls)
    assert all(
        made[kernel] == count for kernel, count in SWAPS[family].items() if kernel.endswith(("norm", "rope", "glu"))
    )
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("deepseek_v3", "model.layers.0.self_attn", "never calls apply_rotary_pos_emb"),
        ("gemma2", "model", "caps its scores"),
        ("gpt_oss", "model", "has sinks"),
        ("doge", "model", "a mask of its own"),
        ("t5", "encoder", "adds a bias"),
        ("bert", "", "loss does not go"),
    ],
)
def test_the_report_gives_the_reason(family, name, reason):
    assert reason in fk.patch_model(build(family), loss=True).skipped[name]


def test_experts_that_run_one_by_one():
    model, plain = build("mixtral"), build("mixtral")
    model.set_experts_implementation("eager")
    assert same_step(patched(model, only="glu"), plain) == {"glu"}


def test_a_rope_is_swapped_where_the_settings_reach_it():
    model = build("deepseek_v3", rope_interleave=False)
    assert len(fk.patch_model(model, only="rope")) == 2
    assert same_step(model, build("deepseek_v3", rope_interleave=False)) == {"rope"}
    assert list(fk.patch_model(build("smollm3", no_rope_layers=[1, 0]), only="rope")) == ["model.layers.0.self_attn"]


@pytest.mark.parametrize(
    ("only", "expected"), [("swiglu", {"glu"}), ("glu", {"glu"}), ("geglu", set()), ("attention", {"attention"})]
)
def test_only_one_kind(only, expected):
    assert same_step(patched(build("llama"), only=only), build("llama")) == expected


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt_neox"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_the_models_own_rounding(family, autocast):
    model = build(family, torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast):
        before = model(TOKENS, **PACKED).logits
        fk.patch_model(model, only=["rms_norm", "layer_norm", "residual", "rope", "glu"])
        after = model(TOKENS, **PACKED).logits
    assert after.dtype == before.dtype
    assert (after == before).float().mean() > 0.95


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma", "gpt_neox", "gpt2"])
def test_a_config_file_gives_the_problems_that_the_model_meets(family):
    model = build(family, torch.bfloat16)
    fk.patch_model(model, only=["rms_norm", "layer_norm", "rope"])
    with fk.trace() as calls:
        model(TOKENS)
    config = model.config.to_dict()
    derived = {
        kernel.problem({"dtype": "bf16", "seq_len": 6, "batch": 2} | dict(zip(sweep, values, strict=True)))
        for kernel in map(find_kernel, BUILT_IN)
        for sweep in kernel.from_model(config)
        for values in itertools.product(*sweep.values())
    }
    for call in calls:
        assert min(distance(call.problem, problem) for problem in derived) <= MAX_DISTANCE, call.problem


def test_other_models_are_not_affected():
    first = build("llama")
    second = type(first)(first.config)
    fk.patch_model(first, loss=True)
    assert step(first)[1]
    assert second.config._attn_implementation == "sdpa"
    assert first.config is first.model.layers[0].self_attn.config
    for other in (second, build("llama"), type(second)(first.config)):
        assert step(other, **PADDED)[1] == []
    assert fk.patch_model(first, loss=True) == {}


def test_only_hooks_copies_and_the_meta_device():
    with torch.device("meta"):
        model = build("llama")
        assert set(fk.patch_model(model, only="rope").values()) == {"rope"}
        seen = []
        model.model.norm.register_forward_hook(lambda *args: seen.append(1))
        assert set(fk.patch_model(model, only=["rms_norm"]).values()) == {"rms_norm"}
    assert seen == []
    real = build("llama")
    model.load_state_dict(real.state_dict(), assign=True)
    model.model.rotary_emb = real.model.rotary_emb
    same_step(model, real)
    assert seen == [1]
    fk.patch_model(real, loss=True)
    for twin in (copy.deepcopy(real), pickle.loads(pickle.dumps(real))):
        assert step(twin)[1] == step(real)[1] != []
    with pytest.raises(InputError, match="Did you mean 'rms_norm'"):
        fk.patch_model(real, only="rmsnorm")


@pytest.mark.parametrize(
    ("family", "inputs", "expected"),
    [
        ("mistral", PADDED, {"attention", "cross_entropy"}),
        pytest.param("llama", {}, {"attention", "cross_entropy"}, marks=pytest.mark.full),
        pytest.param("llama", PADDED, {"attention", "cross_entropy"}, marks=pytest.mark.full),
        pytest.param("gemma2", PADDED, {"cross_entropy"}, marks=pytest.mark.full),
        pytest.param("llama", PACKED, {"cross_entropy"}, marks=pytest.mark.full),
    ],
)
def test_a_patched_model_compiles_whole_and_leaves_pointwise_code_to_the_compiler(family, inputs, expected):
    torch.compiler.reset()
    model = patched(build(family, num_hidden_layers=1), loss=True)
    model.compile(backend="aot_eager", fullgraph=True)
    assert same_step(model, build(family, num_hidden_layers=1), **inputs) == expected


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_inductor_with_dynamic_shapes(family):
    torch.compiler.reset()
    model, plain = patched(build(family, num_hidden_layers=1), loss=True), build(family, num_hidden_layers=1)
    model.compile(fullgraph=True, dynamic=True)
    for length in (6, 5):
        inputs = {"tokens": TOKENS[:, :length].clone(), "attention_mask": PADDED["attention_mask"][:, :length].clone()}
        assert same_step(model, plain, use_cache=False, **inputs) == {"attention", "cross_entropy"}


@pytest.mark.full
def test_a_compiled_decoding_step_is_all_the_models_own():
    torch.compiler.reset()
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static", **PADDED}
    model = patched(build("llama"), loss=True)
    model.compile(backend="eager", fullgraph=True)
    with fk.trace() as calls:
        assert torch.equal(model.generate(TOKENS, **options), build("llama").generate(TOKENS, **options))
    assert kernels(calls) <= {"attention"} and len(calls) <= 2  # the prompt's


@pytest.mark.full
def test_layers_that_are_compiled_one_by_one():
    torch.compiler.reset()
    model = patched(build("mistral"))
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    assert same_step(model, build("mistral"), use_cache=False, **PADDED) == {"attention", "rms_norm"}


@pytest.mark.parametrize("family", ["cohere", "olmo2", "glm"])
def test_a_rope_of_the_same_name_but_other_mathematics_is_reported(family):
    model = build(family, torch.bfloat16)
    before = model(TOKENS).logits
    report = fk.patch_model(model, only="rope")
    assert report == {}
    assert "differs from RoPE" in report.skipped["model.layers.0.self_attn"]
    assert torch.equal(model(TOKENS).logits, before)


def rms(x, eps=1e-6):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


def custom(body):
    class SomeRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.ones(32)), 1e-6

        def forward(self, x):
            return body(self, x).to(x.dtype)

    return SomeRMSNorm()


@pytest.mark.parametrize(
    ("body", "kernel"),
    [
        (lambda m, x: rms(x) * m.weight, "rms_norm"),
        (lambda m, x: rms(x.float() - x.float().mean(-1, keepdim=True)) * m.weight, "layer_norm"),
        (lambda m, x: x.float() / (x.float().pow(2).mean(-1, keepdim=True).sqrt() + m.eps) * m.weight, None),
        (lambda m, x: rms(x, 1e-5) * m.weight, None),
        (lambda m, x: rms(x.clamp(-100, 100)) * m.weight, None),
        (lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.eps) * m.weight, None),
        (lambda m, x: x.float() * torch.rsqrt(x.detach().float().pow(2).mean(-1, True) + m.eps) * m.weight, None),
        (lambda m, x: nn.functional.dropout(rms(x) * m.weight, 0.1, m.training), None),
        (lambda m, x: rms(x.transpose(1, -1)) * m.weight, None),
    ],
)
def test_norms_are_matched_by_their_results(body, kernel):
    report = fk.patch_model(nn.Sequential(custom(body)).eval())
    assert report.get("0") == kernel
    assert ("0" in report.skipped) == (kernel is None)


def test_torchs_own_norms():
    model = nn.Sequential(
        nn.LayerNorm((3, 8), bias=False), nn.RMSNorm((3, 8), elementwise_affine=False), nn.RMSNorm(8), nn.BatchNorm1d(3)
    )
    x = torch.randn(5, 3, 8)
    expected, report = model(x), fk.patch_model(model)
    assert report == {"0": "layer_norm", "1": "rms_norm", "2": "rms_norm"}
    assert str(report).splitlines() == [
        "swapped 1 layer_norm, 2 rms_norm",
        "left 3 alone: it holds more than a weight and a bias",
    ]
    assert_close(model(x), expected)
    assert_close(model[0](input=x), model[0](x))


def apply_rotary_pos_emb(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, q, k, cos, sin):
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q @ k.mT * self.scale


def rope_inputs(dim=8):
    return torch.randn(2, 3, 5, dim), torch.randn(2, 3, 5, dim), torch.randn(2, 5, dim), torch.randn(2, 5, dim)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.fx.symbolic_trace,
        torch.jit.script,
        lambda module: torch.jit.trace(module, rope_inputs()),
        lambda module: torch.export.export(module, rope_inputs()).module(),
        lambda module: torch.compile(module, backend="eager", dynamic=True, fullgraph=True),
    ],
    ids=["fx", "script", "trace", "export", "compile"],
)
def test_a_patched_rope_becomes_a_graph(convert):
    module, inputs = Scores(), rope_inputs()
    assert fk.patch_model(module) == {"": "rope"}
    assert_close(convert(module)(*inputs), Scores()(*inputs))


def test_a_rope_that_the_kernel_refuses_stays_with_the_model():
    module, (q, k, cos, sin) = Scores(), rope_inputs()
    fk.patch_model(module)
    for inputs in (rope_inputs(7), (q, k, cos, sin[:1]), (q, k, cos, sin.half())):
        assert_close(module(*inputs), Scores()(*inputs))


def test_a_parametrized_attention_module_is_patched():
    module, inputs = Scores(), rope_inputs()
    nn.utils.parametrize.register_parametrization(module, "scale", nn.Tanh())
    expected = module(*inputs)
    fk.patch_model(module)
    nn.utils.parametrize.remove_parametrizations(module, "scale")
    with fk.trace() as calls:
        assert_close(module(*inputs), expected)
    assert kernels(calls) == {"rope"}


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_patched_model_exports_to_plain_operators(strict):
    model = build("llama")
    expected = model(TOKENS, use_cache=False).logits
    fk.patch_model(model)
    program = torch.export.export(model, (TOKENS,), {"use_cache": False}, strict=strict)
    plain = decompose(program)
    assert "ops.fusetune" in program.graph_module.code and "ops.fusetune" not in plain.graph_module.code
    assert_close(plain.module()(TOKENS, use_cache=False).logits, expected)
