"""Tiny random transformers models, and a training step to compare them by."""

import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fusetune_kernels as fk

TINY = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SETTINGS = {
    "mistral": GROUPED | {"sliding_window": 3},
    "gemma2": GROUPED | {"sliding_window": 3, "final_logit_softcapping": 1.5},
    "gemma3_text": GROUPED | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": GROUPED | {"logits_scaling": 3.0},
    "gpt2": {},
    "gpt_neox": {},
    "bert": {},
    "t5": {
        "d_kv": 16,
        "d_ff": 48,
        "num_decoder_layers": 2,
        "feed_forward_proj": "gated-silu",
        "decoder_start_token_id": 0,
    },
    "mixtral": GROUPED | EXPERTS,
    "gpt_oss": GROUPED | EXPERTS | {"sliding_window": 3},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "v_head_dim": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    },
}
AUTO = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}

TOKENS = torch.randint(3, 97, (2, 6), generator=torch.Generator().manual_seed(0))
PACKED = {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 3]]), "use_cache": False}
PADDED = {"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])}


def build(family, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | SETTINGS.get(family, GROUPED) | settings)
    model = getattr(transformers, AUTO.get(family, "AutoModelForCausalLM")).from_config(config, dtype=dtype)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5 if parameter.dim() == 1 else 0.1)
    return model.eval()


def patched(model, **options):
    fk.patch_model(model, **options)
    return model


def step(model, tokens=TOKENS, **inputs):
    """The loss, logits and gradients, and the kernel calls that gave them."""
    model.zero_grad()
    torch.manual_seed(1)
    with fk.trace() as calls:
        result = model(input_ids=tokens, **{"labels": tokens} | inputs)
        result.loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return {"loss": result.loss, "logits": result.logits, "gradients": gradients}, calls


def kernels(calls):
    return {call.problem.kernel for call in calls}


def same(actual, expected):
    assert_close(actual, expected, rtol=2e-4, atol=2e-5)


def same_step(model, plain, **inputs):
    """Returns the kernels that `model` ran. It has logits unless it ran the fused loss."""
    (actual, calls), (expected, none) = step(model, **inputs), step(plain, **inputs)
    assert none == []
    same(actual, expected | ({"logits": None} if "cross_entropy" in kernels(calls) else {}))
    return kernels(calls)
