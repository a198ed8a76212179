"""`patch_model(model, loss=True)`."""

import pytest
import torch
from torch import nn

import fusetune_kernels as fk
from support.models import TOKENS, build, patched, same, same_step, step

FUSED = {"cross_entropy"}
SOME = TOKENS.masked_fill(TOKENS % 3 == 0, -100)


def ours(model):
    return patched(model, only=(), loss=True)


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
@pytest.mark.parametrize(
    "inputs",
    [
        {"labels": SOME},
        {"labels": SOME, "num_items_in_batch": torch.tensor(19)},
        {"shift_labels": SOME.flip(1), "num_items_in_batch": 7},
        {"labels": TOKENS[:, -3:], "logits_to_keep": 3},
        {"ignore_index": int(TOKENS[0, 1])},
    ],
)
def test_the_arguments_of_the_loss(family, inputs):
    assert same_step(ours(build(family)), build(family), **inputs) == FUSED


def test_a_router_loss_and_a_head_with_a_bias():
    assert same_step(ours(build("mixtral")), build("mixtral"), output_router_logits=True) == FUSED
    model, plain = build("cohere"), build("cohere")
    for each in (model, plain):
        each.lm_head.bias = nn.Parameter(torch.linspace(-9, 9, 97))
    assert same_step(ours(model), plain) == FUSED


def test_the_loss_is_off_by_default_and_follows_the_config():
    assert step(patched(build("gemma2")))[0]["logits"] is not None
    model, plain = ours(build("gemma2")), build("gemma2")
    for cap in (None, 0.5):
        model.config.final_logit_softcapping = plain.config.final_logit_softcapping = cap
        assert same_step(model, plain) == FUSED


def test_a_scale_that_is_a_tensor_stays_with_the_model():
    model, plain = ours(build("cohere")), build("cohere")
    model.logit_scale = plain.logit_scale = torch.linspace(0.5, 2, 97)
    assert same_step(model, plain) == set()


def test_autocast_and_tuples():
    model, plain = ours(build("llama")), build("llama")
    with torch.autocast("cpu"):
        torch.testing.assert_close(step(model)[0]["loss"], step(plain)[0]["loss"], rtol=1e-3, atol=0)
    same(model(TOKENS, labels=TOKENS, return_dict=False)[0], step(plain)[0]["loss"])


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, args, out: out * 2)


def wrapped(model):
    model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())


def with_another_loss(model):
    model.loss_function = lambda logits, labels, vocab_size, **_: logits.square().mean()


@pytest.mark.parametrize("change", [hooked, wrapped, with_another_loss])
@pytest.mark.parametrize("patch_first", [True, False])
def test_a_changed_head_or_loss_is_left_alone(change, patch_first):
    model, plain = ours(build("llama")) if patch_first else build("llama"), build("llama")
    change(model), change(plain)
    if not patch_first:
        report = fk.patch_model(model, only=(), loss=True)
        assert (report, list(report.skipped)) == ({}, ["lm_head"])
    assert same_step(model, plain) == set()
