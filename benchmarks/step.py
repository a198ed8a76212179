"""A whole training step of a Hugging Face model, patched against unpatched, with default configs and random weights.

python benchmarks/step.py                    three families, 2×1,024 tokens in bf16, one row left-padded
python benchmarks/step.py --compile          both under torch.compile
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers
from device import DEVICE
from printing import heading, row

import fusetune_kernels as fk
from fusetune_kernels.runtime.devices import DTYPES

SPEED, COMPILED, SAVED = 1.2, 0.98, 0.5  # the targets
_SMALL = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, "num_key_value_heads": 2}
MODELS: dict[str, dict[str, Any]] = {  # each with its family's full vocabulary
    "llama": {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    | {"num_hidden_layers": 8, "vocab_size": 49152},
    "qwen3": _SMALL | {"num_hidden_layers": 4, "head_dim": 64, "vocab_size": 151936},
    "mistral": _SMALL | {"num_hidden_layers": 16, "head_dim": 64, "vocab_size": 32768, "sliding_window": 512},
}


def batch(vocabulary: int, tokens: int) -> dict[str, torch.Tensor]:
    """The second row starts with an eighth of padding. No loss is taken at a padded position."""
    ids, mask = torch.randint(vocabulary, (2, tokens), device=DEVICE), torch.ones(2, tokens, device=DEVICE).long()
    labels, padding = ids.clone(), tokens // 8
    mask[1, :padding], labels[1, : padding + 1] = 0, -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def step(model: Any, inputs: dict[str, torch.Tensor]) -> tuple[float, float]:
    """Returns the loss and the seconds."""
    model.zero_grad()
    started = time.perf_counter()
    loss = model(**inputs, use_cache=False).loss
    loss.backward()
    return loss.item(), time.perf_counter() - started


def profiled(model: Any, inputs: dict[str, torch.Tensor]) -> tuple[tuple[int, int], tuple[float, float]]:
    """The bytes saved for backward and the peak of those allocated, with weights in neither; and what `step` gives."""
    weights, saved = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(t: torch.Tensor) -> torch.Tensor:
        saved[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
        return t.detach()

    model.zero_grad()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with profile, torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        result = step(model, inputs)
    events = (each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")
    held = peak = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        peak = max(peak, held := held + event.nbytes())
    return (sum(size for address, size in saved.items() if address not in weights), peak), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--dtype", default="bf16", choices=list(DTYPES))
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--once", action="store_true", help="time the one profiled pair, where a step takes minutes")
    args = parser.parse_args()
    target = COMPILED if args.compile else SPEED
    count = 1 if args.once else args.pairs
    print(f"{args.dtype}, 2×{args.tokens:,} tokens, {count} pairs. The target is {target}× the speed.\n")
    sizes = () if args.compile else (f"saved, MB (target {SAVED}×)", "peak, MB")
    heading("model", "unpatched, s", "patched, s", "speed (range)", "losses", "gradients differ by", *sizes)
    for family in args.models.split(","):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **MODELS[family], tie_word_embeddings=True)
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[args.dtype]).to(DEVICE).train()
        fk.patch_model(patched := copy.deepcopy(plain), loss=True)
        inputs, models = batch(config.vocab_size, args.tokens), [plain, patched]
        results: tuple[list[Any], list[Any]] = [], []
        if args.compile:
            models, cells = [torch.compile(each) for each in models], []
            for each in models:
                step(each, inputs)
        else:  # this is the warm-up too
            step(patched, batch(config.vocab_size, 16))
            bytes_held, steps = zip(*(profiled(each, inputs) for each in models), strict=True)
            pairs = zip(*bytes_held, strict=True)
            cells = [f"{old / 1e6:,.0f} to {new / 1e6:,.0f} ({new / old:.2f}×)" for old, new in pairs]
            if args.once:
                results = [steps[0]], [steps[1]]
        for pair in range(0 if results[0] else args.pairs):
            for side in (pair % 2, 1 - pair % 2):
                results[side].append(step(models[side], inputs))
        (losses, old), (new_losses, new) = (zip(*each, strict=True) for each in results)
        ratios = [a / b for a, b in zip(old, new, strict=True)]
        theirs, ours = (torch.cat([p.grad.flatten().float() for p in each.parameters()]) for each in (plain, patched))
        row(
            f"{family}, {plain.num_parameters() / 1e6:.0f}M",
            *(f"{statistics.median(each):.2f}" for each in (old, new)),
            f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{losses[0]:.4f}, {new_losses[0]:.4f}",
            f"{(ours - theirs).norm() / theirs.norm():.1e}",
            *cells,
        )


if __name__ == "__main__":
    main()
