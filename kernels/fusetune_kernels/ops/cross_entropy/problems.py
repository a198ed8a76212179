"""Linear cross-entropy's problems: naming a real call, making inputs for a name, and what a call must cost."""

from typing import Any

import torch

from fusetune_core.axes import DTYPE, PASS, Axis, dtype_name
from fusetune_core.types import Params, Problem
from fusetune_kernels.ops.cross_entropy import arguments
from fusetune_kernels.ops.cross_entropy.arguments import Options
from fusetune_kernels.runtime.devices import DTYPES

AXES = (
    DTYPE,
    PASS,
    Axis("tokens", 2048, help="rows of the input, ignored ones included"),
    Axis("hidden_size", 1024),
    Axis("vocab_size", 32000),
    Axis("training", False, "option", help="forward also computes the gradients of a mean or a sum"),
    Axis("frozen", False, "option", help="the weight gets no gradient"),
    Axis("biased", False, "option", help="the linear layer has a bias"),
    Axis("smoothing", False, "option", help="labels are smoothed"),
    Axis("softcap", False, "option", help="the logits are soft-capped"),
)
_IGNORED = slice(3, None, 64)  # enough for the check to see them, and too few to change a time


def _has_gradients(p: Params | Problem, pass_: str) -> bool:
    return pass_ == "backward" or p["training"]


def normalize(p: dict[str, Any]) -> dict[str, Any]:
    training = p["training"] and p["pass"] == "forward"
    return p | {"training": training, "frozen": p["frozen"] and _has_gradients(p, p["pass"])}


def describe(*args: Any) -> Params:
    arguments.validate(*args)
    x, weight, bias, target, grad, options = args
    point = {
        "dtype": dtype_name(x.dtype),
        "pass": "forward" if grad is None else "backward",
        "tokens": target.numel(),
        "hidden_size": weight.shape[1],
        "vocab_size": weight.shape[0],
        "training": options.training,
        "frozen": not options.wants_weight,
        "biased": bias is not None,
        "smoothing": options.label_smoothing > 0,
        "softcap": options.softcap is not None,
    }
    return normalize(point)


def make_inputs(p: Problem, device: torch.device) -> tuple[Any, ...]:
    """Logits have a standard deviation of 2, as a model's do. Only a loss for each token has a backward pass."""
    tokens, hidden, vocabulary, backward = p["tokens"], p["hidden_size"], p["vocab_size"], p.pass_ == "backward"
    x, weight = (torch.randn(rows, hidden, dtype=DTYPES[p.dtype], device=device) for rows in (tokens, vocabulary))
    weight *= 2 / max(hidden, 1) ** 0.5
    bias = torch.randn(vocabulary, dtype=x.dtype, device=device) if p["biased"] else None
    options = Options(
        reduction="none" if backward else "mean",
        label_smoothing=0.1 if p["smoothing"] else 0.0,
        softcap=5.0 if p["softcap"] else None,
        wants_weight=not p["frozen"],
        training=p["training"],
    )
    target = torch.randint(vocabulary, (tokens,), device=device)
    target[_IGNORED] = options.ignore_index
    grad = torch.randn(tokens, dtype=arguments.loss_dtype(x.dtype), device=device) if backward else None
    return x, weight, bias, target, grad, options


def moved_bytes(p: Problem) -> int:
    x, weight, bias = p["tokens"] * p["hidden_size"], p["vocab_size"] * p["hidden_size"], p["vocab_size"] * p["biased"]
    written = x + bias + (0 if p["frozen"] else weight) if _has_gradients(p, p.pass_) else 0
    return (x + weight + bias + written) * DTYPES[p.dtype].itemsize + 8 * p["tokens"]


def flops(p: Problem) -> int:
    products = 3 - p["frozen"] if _has_gradients(p, p.pass_) else 1
    kept = p["tokens"] - len(range(p["tokens"])[_IGNORED])
    return 2 * products * kept * p["hidden_size"] * p["vocab_size"]
