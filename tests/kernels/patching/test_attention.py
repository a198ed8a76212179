"""Our attention inside transformers models."""

import pytest
import torch
from transformers import DynamicCache, masking_utils

import fusetune_kernels as fk
from support.models import PACKED, PADDED, TOKENS, build, kernels, patched, same, same_step, step


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("inputs", [{}, PADDED], ids=["whole", "padded"])
def test_generate(family, cache, inputs):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, **inputs}
    expected, model = build(family).generate(TOKENS, **options), patched(build(family), loss=True)
    with fk.trace() as calls:
        actual = model.generate(TOKENS, **options)
    same(actual.logits, expected.logits)
    assert torch.equal(actual.sequences, expected.sequences)
    assert sum(call.problem.kernel == "attention" for call in calls) == 2 * 3


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_several_tokens_after_a_cache(family):
    def run(model):
        cache, mask = DynamicCache(config=model.config), PADDED["attention_mask"]
        with torch.inference_mode():
            return [
                model(TOKENS[:, start:end], attention_mask=mask[:, :end], cache=cache).logits
                for start, end in ((0, 4), (4, 6))
            ]

    with fk.trace() as calls:
        same(run(patched(build(family), only="attention")), run(build(family)))
    assert len(calls) == 4


def test_holes_and_a_row_of_padding_alone():
    mask = torch.tensor([[1, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0]])
    model = patched(build("mistral"), only="attention")
    assert same_step(model, build("mistral"), attention_mask=mask) == {"attention"}
    assert all(each.grad.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_custom_mask_stays_with_the_model(dtype):
    mask = (torch.rand(2, 1, 6, 6, generator=torch.Generator().manual_seed(0)) > 0.3).to(dtype)
    assert same_step(patched(build("llama"), only="attention"), build("llama"), attention_mask=mask) == set()


@pytest.mark.parametrize("change", ["in place", "overlay"])
def test_a_changed_mask_stays_with_the_model(change):
    def run(model):
        overlay = {"or_mask_function": lambda batch, head, query, key: key == 4} if change == "overlay" else {}
        embeds = torch.empty(2, 6, 64)
        mask = masking_utils.create_causal_mask(model.config, embeds, PADDED["attention_mask"], None, **overlay)
        if change == "in place":
            mask[..., 4] = True
        return model(TOKENS, attention_mask=mask).logits

    with fk.trace() as calls, torch.inference_mode():
        same(run(patched(build("llama"), only="attention")), run(build("llama")))
    assert calls == []


@pytest.mark.parametrize("inputs", [{"use_cache": False}, PADDED, PACKED], ids=["whole", "padded", "packed"])
def test_a_copy_of_the_mask_is_still_ours(inputs):
    def copy_the_mask(layer, args, named):
        return args, named | {"attention_mask": named["attention_mask"].clone()}

    model = patched(build("mistral"), only="attention")
    for layer in model.model.layers:
        layer.register_forward_pre_hook(copy_the_mask, with_kwargs=True)
    assert same_step(model, build("mistral"), **inputs) == {"attention"}


def test_dropout_stays_with_the_model():
    model, plain = build("llama", attention_dropout=0.5), build("llama", attention_dropout=0.5)
    assert "dropout" in fk.patch_model(model, only="attention").limits["model"]
    assert same_step(model, plain, **PADDED) == {"attention"}
    assert same_step(model.train(), plain.train(), **PADDED) == set()


def test_eager_attention_keeps_its_weights():
    model, plain = patched(build("llama")), build("llama")
    for each in (model, plain):
        each.set_attn_implementation("eager")
    options = {"output_attentions": True, "output_hidden_states": True, **PADDED}
    actual, expected = model(TOKENS, **options), plain(TOKENS, **options)
    assert (len(actual.attentions), len(actual.hidden_states)) == (2, 3)
    same((actual.attentions, actual.hidden_states), (expected.attentions, expected.hidden_states))
    assert "output_attentions" in fk.patch_model(plain).skipped["model"]


def test_another_librarys_sdpa_is_called(monkeypatch):
    model, sdpa = patched(build("llama"), only="attention"), torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: sdpa(*a, **k) / 2)
    assert same_step(model, build("llama")) == set()


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("inputs", [{}, PADDED], ids=["whole", "padded"])
def test_the_meta_device_makes_the_same_calls(family, inputs):
    real = step(patched(build(family), loss=True), **inputs)[1]
    with torch.device("meta"):
        model = patched(build(family), loss=True)
    calls = step(model, TOKENS.to("meta"), **{name: each.to("meta") for name, each in inputs.items()})[1]
    assert [call.problem for call in calls] == [call.problem for call in real]
    assert len(kernels(calls)) == 5
