"""`tune run --model` plans exactly the calls that the patched model makes with real weights."""

import json
import sys

import pytest
import torch
import transformers

import fusetune_kernels as fk
from fusetune.plan.request import make_plan
from fusetune_core.errors import InputError

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "vocab_size": 99,
    "pad_token_id": 0,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
FAMILIES = {
    "llama": TEXT,
    "gemma3_text": TEXT | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": TEXT | EXPERTS,
    "mixtral": TEXT | EXPERTS,
    "gpt2": {"n_embd": 32, "n_head": 4, "n_layer": 1, "vocab_size": 99},
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 4,
        "vocab_size": 99,
        "decoder_start_token_id": 0,
    },
    "gemma3": {"text_config": TEXT, "vision_config": VISION | {"patch_size": 14}, "mm_tokens_per_image": 4},
}


def saved(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    config.save_pretrained(tmp_path)
    return config


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_is_the_patched_models_calls(tmp_path, family):
    config = saved(tmp_path, family)
    plan = make_plan(model=str(tmp_path), axes={"seq_len": ["12"], "batch": ["2"], "dtype": ["fp32"]})
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    model, ids = auto.from_config(config, dtype=torch.float32), torch.randint(1, 99, (2, 12))
    fk.patch_model(model, loss=True)
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if family == "t5" else {})}
    with fk.trace() as calls:
        with torch.no_grad():
            model.eval()(**inputs)
        model.train()(**inputs, labels=ids).loss.backward()
    assert not plan.notes and calls
    assert {job.problem for job in plan.jobs} == {call.problem for call in calls}


def test_decoding_and_other_flags(tmp_path):
    saved(tmp_path, "llama")
    plan = make_plan(model=str(tmp_path), kernels=["attention"], axes={"pass": ["forward"], "heads": ["8"]})
    assert {(job.problem["seq_len"], job.problem["kv_len"], job.problem["heads"]) for job in plan.jobs} == {
        (1, 2048, 8), (128, 128, 8), (2048, 2048, 8)
    }  # fmt: skip


def test_a_repositorys_own_code_is_never_run_and_the_plan_says_that_it_guessed(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = TEXT | {"model_type": "novel", "rms_norm_eps": 1e-6, "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = make_plan(model=str(tmp_path), kernels=["rms_norm"])
    assert plan.jobs and "a guess" in plan.notes[0] and not (tmp_path / "ran").exists()


def test_without_transformers_the_plan_is_a_guess(tmp_path, monkeypatch):
    saved(tmp_path, "llama")
    monkeypatch.setitem(sys.modules, "transformers", None)
    plan = make_plan(model=str(tmp_path), kernels=["rope"])
    assert plan.jobs and "transformers is not installed" in plan.notes[0]


def test_a_hub_name_fetches_only_the_config(tmp_path, monkeypatch):
    saved(tmp_path, "llama")
    files = {("team/tiny", "config.json"): str(tmp_path / "config.json")}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *asked: files[asked])
    assert make_plan(model="team/tiny", kernels=["rope"]).jobs
    with pytest.raises(InputError, match="team/absent is no file or folder here"):
        make_plan(model="team/absent")
