"""The whole loop: sweep RoPE, export a table, load it, measure the gain afresh, and open the dashboard."""

import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

import fusetune_kernels as fk


def tune(*args: str) -> None:
    print(f"\n$ fusetune {' '.join(args)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "fusetune", *args]):
        sys.exit(status)


def eager(t: torch.Tensor, freqs: torch.Tensor) -> torch.Tensor:
    low, high = t.chunk(2, -1)
    return t * freqs.cos().to(t.dtype) + torch.cat((-high, low), -1) * freqs.sin().to(t.dtype)


def seconds(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> float:
    for _ in range(3):
        function(*inputs).flatten()[0].item()  # reading a value waits for a GPU
    start = time.perf_counter()
    for _ in range(5):
        out = function(*inputs)
    out.flatten()[0].item()
    return (time.perf_counter() - start) / 5


def compare() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    t = torch.randn(2048, 1, 32, 128, dtype=torch.bfloat16, device=device)
    freqs = (
        torch.outer(torch.arange(2048.0), 500_000 ** -(torch.arange(64) / 64)).repeat(1, 2)[:, None, None].to(device)
    )
    times: dict[str, list[float]] = {"eager PyTorch": [], "default config": [], "tuned config": []}
    for _ in range(30):
        for name, samples in random.sample(list(times.items()), len(times)):
            fk.load_configs("configs.json" if name == "tuned config" else None)
            samples.append(seconds(eager if name == "eager PyTorch" else fk.fused_apply_rotary_pos_emb, t, freqs))
    fk.load_configs("configs.json")
    with fk.trace() as calls:
        torch.testing.assert_close(fk.fused_apply_rotary_pos_emb(t, freqs), eager(t, freqs))
    print(f"\nLlama 3 8B's queries at 2,048 tokens, with configs.json loaded: {calls[0].config} ({calls[0].source})")
    tuned = statistics.median(times["tuned config"])
    for name, samples in times.items():
        median = statistics.median(samples)
        print(f"  {name:15}{median * 1e6:10,.0f} µs {median / tuned:6.2f}× the tuned time")


def port() -> int:
    """The dashboard's usual port, or 0 for any free one if that is taken."""
    try:
        socket.create_server(("127.0.0.1", 8000)).close()
    except OSError:
        return 0
    return 8000


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # the locale may have no µ
    tune("run", "demo")
    tune("export", "-o", "configs.json")
    compare()
    tune("report", "-o", "report.html")
    if sys.stdin.isatty() and sys.stdout.isatty():
        tune("serve", "--port", str(port()))
    else:
        print(f"\nOpen report.html, or start the dashboard with: {sys.executable} -m fusetune serve")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
