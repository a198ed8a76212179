"""A compiled Llama block's training step, patched against unpatched. Patching must not get in the compiler's way."""

import copy
from functools import partial

import torch
from cases import Function
from comparing import Rows, bench_each, require, seconds, within
from device import DEVICE
from peers import compiled
from printing import heading, row
from sweeping import options, tune
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

import fusetune_kernels as fk

BLOCKS = [(576, 9, 3, 1536, 512), (256, 4, 2, 688, 128)]  # hidden, heads, key heads, MLP width, tokens


def steps(hidden: int, heads: int, kv_heads: int, width: int, tokens: int) -> dict[str, Function]:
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

    def step_of(block: torch.nn.Module) -> Function:
        loss_of = compiled(lambda: block(x, position_embeddings=angles).square().mean())

        def step() -> torch.Tensor:
            loss = loss_of()
            torch.autograd.grad(loss, [x, *block.parameters()])
            return loss

        return step

    return {"unpatched": step_of(plain), "patched": step_of(patched)}


def label(sizes: tuple[int, ...]) -> str:
    return f"hidden {sizes[0]}, 2×{sizes[-1]} tokens"


def main() -> None:
    args = options(__doc__)
    blocks = {sizes: steps(*sizes) for sizes in BLOCKS[-1 if args.quick else 0 :] if args.only in label(sizes)}
    if not blocks:
        raise SystemExit(f"no block's label holds {args.only!r}")
    with fk.trace() as calls:
        for each in blocks.values():
            each["patched"]()
    if calls:
        fk.load_configs(tune([call.problem for call in calls], args, trials=12))
    heading("fp32 block", "unpatched, ms", "patched, ms", "unpatched over patched", "loss, unpatched", "loss, patched")

    def report(sizes: tuple[int, ...], rows: Rows) -> None:
        require(label(sizes), *rows.values())
        old, new = map(seconds, rows.values())
        ratio = f"{old / new:.3f}{' (noisy)' * rows['patched']['noisy']}"
        losses = (f"{step().item():.6f}" for step in blocks[sizes].values())
        row(label(sizes), f"{old * 1e3:.1f}", f"{new * 1e3:.1f}", ratio, *losses)

    candidates = {"unpatched": lambda unpatched, patched: unpatched(), "patched": lambda unpatched, patched: patched()}
    bench_each(candidates, lambda case: steps(*case), list(blocks), report, check=partial(within, 1e-4))


if __name__ == "__main__":
    main()
