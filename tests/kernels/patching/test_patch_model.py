"""`patch_model` on tiny random Hugging Face models, and on modules that only look like norms."""

import copy
import itertools
import pickle
from collections import Counter

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from fusetune_core.lookup import MAX_DISTANCE, distance
from fusetune_kernels.export import decompose
from fusetune_kernels.registry import BUILT_IN, find_kernel

TINY = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SWAPS = {
    "llama": {"rms_norm": 5, "rope": 2},
    "mistral": {"rms_norm": 5, "rope": 2},
    "qwen2": {"rms_norm": 5, "rope": 2},
    "qwen3": {"rms_norm": 9, "rope": 2},
    "gemma": {"rms_norm": 5, "rope": 2},
    "gemma2": {"rms_norm": 9, "rope": 2},
    "gpt_neox": {"layer_norm": 5, "rope": 2},
    "gpt2": {"layer_norm": 5},
}
TOKENS = torch.randint(3, 97, (2, 4), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.tensor([[0, 1, 2, 3], [0, 1, 0, 1]])


def build(family, dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {name: n for name, n in TINY.items() if not family.startswith("gpt") or name != "num_key_value_heads"}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes), dtype=dtype
    )
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5 if parameter.dim() == 1 else 0.1)
    return model.eval()


def step(model):
    model.zero_grad()
    with fk.trace() as calls:
        result = model(TOKENS, position_ids=POSITIONS, labels=TOKENS)
        result.loss.backward()
    return result.logits, {name: each.grad for name, each in model.named_parameters()}, calls


@pytest.mark.parametrize("family", SWAPS)
def test_logits_gradients_and_tokens_are_kept(family):
    model = build(family)
    *before, _ = step(model)
    tokens = model.generate(TOKENS, max_new_tokens=4, do_sample=False)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    report = fk.patch_model(model)
    assert (Counter(report.values()), report.skipped) == (SWAPS[family], {})
    *after, calls = step(model)
    assert_close(after, before, rtol=1e-4, atol=1e-5)
    assert {call.problem.kernel for call in calls} == set(SWAPS[family])
    assert torch.equal(model.generate(TOKENS, max_new_tokens=4, do_sample=False), tokens)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt_neox"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_the_models_own_rounding(family, autocast):
    model = build(family, torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast):
        before = model(TOKENS, position_ids=POSITIONS).logits
        fk.patch_model(model)
        after = model(TOKENS, position_ids=POSITIONS).logits
    assert after.dtype == before.dtype
    assert (after == before).float().mean() > 0.95


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma", "gpt_neox", "gpt2"])
def test_a_config_file_gives_the_problems_that_the_model_meets(family):
    model = build(family, torch.bfloat16)
    fk.patch_model(model)
    with fk.trace() as calls:
        model(TOKENS)
    config = model.config.to_dict()
    derived = {
        kernel.problem({"dtype": "bf16", "seq_len": 4, "batch": 2} | dict(zip(sweep, values, strict=True)))
        for kernel in map(find_kernel, BUILT_IN)
        for sweep in kernel.from_model(config)
        for values in itertools.product(*sweep.values())
    }
    for call in calls:
        assert min(distance(call.problem, problem) for problem in derived) <= MAX_DISTANCE, call.problem


def test_other_models_are_not_affected():
    first, second = build("llama"), build("llama")
    fk.patch_model(first)
    assert step(first)[2]
    assert step(second)[2] == step(build("llama"))[2] == []
    assert fk.patch_model(first) == {}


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
    assert_close(step(model)[0], step(real)[0])
    assert seen == [1]
    fk.patch_model(real)
    for twin in (copy.deepcopy(real), pickle.loads(pickle.dumps(real))):
        assert len(step(twin)[2]) == len(step(real)[2]) > 0
    with pytest.raises(InputError, match="Did you mean 'rms_norm'"):
        fk.patch_model(real, only="rmsnorm")


def test_a_patched_model_compiles_whole():
    model = build("llama")
    expected = model(TOKENS, use_cache=False).logits
    fk.patch_model(model)
    with fk.trace() as calls:
        assert_close(
            torch.compile(model, backend="aot_eager", fullgraph=True)(TOKENS, use_cache=False).logits, expected
        )
    assert Counter(call.problem.kernel for call in calls) == {"rms_norm": 5, "rope": 4}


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
    assert len(calls) == 2


@pytest.mark.parametrize("strict", [False, True])
def test_a_patched_model_exports_to_plain_operators(strict):
    model = build("llama")
    expected = model(TOKENS, use_cache=False).logits
    fk.patch_model(model)
    program = torch.export.export(model, (TOKENS,), {"use_cache": False}, strict=strict)
    plain = decompose(program)
    assert "ops.fusetune" in program.graph_module.code and "ops.fusetune" not in plain.graph_module.code
    assert_close(plain.module()(TOKENS, use_cache=False).logits, expected)
