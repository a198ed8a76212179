"""The whole loop on a real model: patch it, record its shapes, tune them, load the table, and compare.

Needs `pip install transformers`, and downloads the model (270 MB) on first use.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusetune_kernels as fk

PROMPT = "Explain, step by step, why a kernel that reads its input once is faster than one that reads it five times. "
NEW_TOKENS = 24


def generate(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=NEW_TOKENS, do_sample=False)


def train(model: Any, tokens: torch.Tensor) -> tuple[float, torch.Tensor]:
    model.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss.item(), torch.cat([each.grad.flatten() for each in model.parameters()])


def phases(model: Any, tokens: torch.Tensor) -> dict[str, Callable[[], object]]:
    """Reading a value from each result waits for a GPU."""

    @torch.no_grad()
    def prefill() -> object:
        return model(tokens, logits_to_keep=1).logits.argmax().item()

    with torch.no_grad():
        cache = model(tokens).past_key_values

    @torch.no_grad()
    def decode() -> object:
        chosen = model(tokens[:, -1:], past_key_values=cache).logits.argmax().item()
        cache.crop(-1)
        return chosen

    return {f"prefill of {tokens.shape[1]} tokens": prefill, "one-token decoding": decode}


def paired_times(first: Callable[[], object], second: Callable[[], object], pairs: int) -> tuple[list[float], ...]:
    times: tuple[list[float], ...] = [], []
    for turn in range(pairs + 1):
        for side in (turn % 2, 1 - turn % 2):
            start = time.perf_counter()
            (first, second)[side]()
            times[side].append(time.perf_counter() - start)
    return tuple(each[1:] for each in times)


def tune(out: Path) -> None:
    """Records the job in another process, tunes its calls, and loads the table."""
    shapes, table, db = out / "shapes.jsonl", out / "configs.json", f"--db={out / 'fusetune.db'}"
    shapes.unlink(missing_ok=True)
    subprocess.run([sys.executable, *sys.argv, "--job"], env=os.environ | {"FUSETUNE_RECORD": str(shapes)}, check=True)
    # --force: this process, which only waits, holds the same GPU.
    for command in (["run", shapes, "--force"], ["export", "-o", table], ["show", "--coverage", shapes]):
        subprocess.run([sys.executable, "-m", "fusetune", *map(str, command), db], check=True)
    fk.load_configs(table)
    fk.warmup(shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--out", type=Path, default=Path("results/smollm2"))
    parser.add_argument("--job", action="store_true", help="only run the patched model, as the recorded job")
    parser.add_argument("--no-tuning", action="store_true", help="compare with the default configs")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(PROMPT * 10, return_tensors="pt").input_ids.to(device)
    patched = copy.deepcopy(original)
    report = fk.patch_model(patched, loss=True)
    if args.job:
        generate(patched, tokens)
        train(patched, tokens)
        return

    print(report, flush=True)
    if not args.no_tuning:
        tune(args.out)

    same_tokens = torch.equal(generate(original, tokens), generate(patched, tokens))
    (loss, grads), (new_loss, new_grads) = train(original, tokens), train(patched, tokens)
    error = ((new_grads - grads).norm() / grads.norm()).item()
    print(f"same {NEW_TOKENS} greedy tokens: {same_tokens}")
    print(f"loss {loss:.6f} before and {new_loss:.6f} after; relative error of all gradients {error:.1e}")
    # PyTorch's own fp32 softmax over the whole vocabulary accounts for most of that error.
    if not (same_tokens and abs(new_loss - loss) < 1e-4 and error < 1e-3):
        sys.exit("the patched model differs from the original")
    for (name, before), after in zip(phases(original, tokens).items(), phases(patched, tokens).values(), strict=True):
        old, new = paired_times(before, after, 30)
        low, middle, high = statistics.quantiles([a / b for a, b in zip(old, new, strict=True)])
        print(
            f"{name}: {statistics.median(old) * 1e3:.1f} ms before, {statistics.median(new) * 1e3:.1f} ms after; "
            f"{middle:.3f}× (quartiles {low:.3f} to {high:.3f})"
        )


if __name__ == "__main__":
    main()
