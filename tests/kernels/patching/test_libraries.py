"""A patched model beside the libraries that train, shard, place and patch models."""

import functools
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from transformers.models.llama import modeling_llama as llama

import fusetune_kernels as fk
from support.models import PADDED, TOKENS, build, kernels, patched, same, same_step, step

ALL = {"rms_norm", "rope", "glu", "attention", "cross_entropy"}


def halved(function):
    @functools.wraps(function)
    def wrapper(*args, **named):
        out = function(*args, **named)
        return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2

    return wrapper


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (llama, "apply_rotary_pos_emb"),
        *((each, "forward") for each in (llama.LlamaAttention, llama.LlamaMLP, llama.LlamaRMSNorm)),
        *((each, "forward") for each in (llama.LlamaDecoderLayer, transformers.activations.SiLUActivation)),
    ],
)
def test_another_librarys_change_takes_effect(monkeypatch, owner, name, patch_first):
    model = patched(build("llama")) if patch_first else build("llama")
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    same_step(patched(model), build("llama"))
    monkeypatch.undo()
    same_step(model, build("llama"))


@pytest.mark.parametrize("with_shapes", [True, False])
def test_parameters_that_are_empty_while_patching(with_shapes):
    model = build("llama")
    whole = [(each, each.data) for each in model.parameters()]
    for parameter, data in whole:
        parameter.data = torch.empty(0)
        if with_shapes:
            parameter.ds_shape = data.shape
    assert fk.patch_model(model).skipped == {}
    for parameter, data in whole:
        parameter.data = data
    assert same_step(model, build("llama")) == ALL - {"cross_entropy"}


@pytest.mark.parametrize("patch_first", [True, False])
def test_a_device_map_that_offloads(tmp_path, patch_first):
    plain, model = build("llama"), build("llama")
    expected = fk.patch_model(build("llama"))
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.rotary_emb", "lm_head"), "cpu")
    report = fk.patch_model(model) if patch_first else None
    accelerate.dispatch_model(model, places | {"model.layers.1": "disk", "model.norm": "disk"}, offload_dir=tmp_path)
    report = report or fk.patch_model(model)
    assert (report, report.residuals, report.skipped) == (expected, expected.residuals, {})
    with fk.trace() as calls, torch.no_grad():
        same(model(TOKENS, **PADDED).logits, plain(TOKENS, **PADDED).logits)
    assert len(calls) == 5 + 2 + 2 + 2


def test_the_loss_under_a_device_map():
    model = accelerate.dispatch_model(build("llama"), {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert same_step(patched(model, loss=True), build("llama")) == ALL


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("head", [[], ["lm_head"]])
def test_lora(patch_first, head):
    def adapted(model):
        torch.manual_seed(0)
        targets = ["q_proj", "gate_proj", "down_proj", *head]
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = build("llama")
    model = adapted(patched(model, loss=True)) if patch_first else patched(adapted(model), loss=True)
    assert same_step(model, adapted(build("llama")), **PADDED) == ALL - ({"cross_entropy"} if head else set())


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2 gives a layer its mask by position
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(family, reentrant):
    model, plain = (build(family, attn_pdrop=0.0).train() for _ in range(2))
    patched(model, loss=True).gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):  # as offloading does
        assert "attention" in same_step(model, plain, use_cache=False, **PADDED)
    forward = [call for call in step(model, use_cache=False)[1] if call.problem.pass_ == "forward"]
    assert sum(call.problem.kernel == "attention" for call in forward) == 2 * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trainer_and_the_checkpoint_that_it_saves(tmp_path):
    def trained(model):
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
        options |= {"learning_rate": 0.1, "use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        masks = PADDED["attention_mask"]
        rows = [
            {"input_ids": row, "attention_mask": mask, "labels": row.masked_fill(mask == 0, -100)}
            for row, mask in zip(TOKENS, masks, strict=True)
        ]
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows)
        losses = trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]
        trainer.save_model()
        return losses, model.state_dict()

    expected = trained(build("llama"))
    with fk.trace() as calls:
        same(trained(patched(build("llama"), loss=True)), expected)
    assert kernels(calls) == ALL
    assert "fusetune" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    same(loaded.state_dict(), expected[1])
    assert step(loaded)[1] == []


@pytest.mark.parametrize("head_apart", [False, True])
def test_fsdp2(head_apart):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model, mesh = patched(build("llama"), loss=True), torch.distributed.init_device_mesh("cpu", (1,))
        for module in (*model.model.layers, *[model.lm_head] * head_apart, model):
            fully_shard(module, mesh=mesh)
        (actual, calls), expected = step(model, **PADDED), step(build("llama"), **PADDED)[0]
        same(actual["loss"], expected["loss"])
        same({name: each.full_tensor() for name, each in actual["gradients"].items()}, expected["gradients"])
        assert kernels(calls) == ALL - ({"cross_entropy"} if head_apart else set())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.full
def test_a_pickle_opens_in_a_new_process(tmp_path):
    torch.save((patched(build("llama"), loss=True), TOKENS), tmp_path / "model.pt")
    code = """
import torch
model, tokens = torch.load("model.pt", weights_only=False)
import fusetune_kernels as fk
with fk.trace() as calls:
    model(tokens, labels=tokens)
print(*{call.problem.kernel for call in calls})
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert set(done.stdout.split()) == ALL, done.stderr
