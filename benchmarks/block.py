"""A compiled Llama block's training step, patched against unpatched. Patching must not get in the compiler's way."""

import copy
from typing import Any

import torch
from sweeping import options, tune
from timing import DEVICE, compiled, heading, interleave, row
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

import fusetune_kernels as fk

BLOCKS = [(576, 9, 3, 1536, 512), (256, 4, 2, 688, 128)]  # hidden, heads, key heads, MLP width, tokens


def steps(hidden: int, heads: int, kv_heads: int, width: int, tokens: int) -> dict[str, Any]:
    config = LlamaConfig(
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=width,
        attn_implementation="sdpa",
    )
    plain = LlamaDecoderLayer(config, 0).to(DEVICE)
    patched = copy.deepcopy(plain)
    fk.patch_model(patched)
    x = torch.randn(2, tokens, hidden, device=DEVICE, requires_grad=True)
    angles = LlamaRotaryEmbedding(config).to(DEVICE)(x, torch.arange(tokens, device=DEVICE)[None])

    def step_of(block: torch.nn.Module) -> Any:
        loss_of = compiled(lambda: block(x, position_embeddings=angles).square().mean())

        def step() -> torch.Tensor:
            loss = loss_of()
            torch.autograd.grad(loss, [x, *block.parameters()])
            return loss

        return step

    return {"unpatched": step_of(plain), "patched": step_of(patched)}


def main() -> None:
    args = options(__doc__)
    blocks = {sizes: steps(*sizes) for sizes in BLOCKS}
    with fk.trace() as calls:
        for each in blocks.values():
            each["patched"]()
    if calls:
        fk.load_configs(tune([call.problem for call in calls], args, trials=12))
    heading("fp32 block", "unpatched, ms", "patched, ms", "unpatched over patched", "loss, unpatched", "loss, patched")
    for (hidden, *_, tokens), each in blocks.items():
        old, new = interleave({name: [step] for name, step in each.items()}, lambda name: None, 30).values()
        losses = (f"{step().item():.6f}" for step in each.values())
        row(f"hidden {hidden}, 2×{tokens} tokens", f"{old * 1e3:.1f}", f"{new * 1e3:.1f}", f"{old / new:.3f}", *losses)


if __name__ == "__main__":
    main()
