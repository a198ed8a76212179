"""The `torch` candidates: the shared loop with `log_softmax` for the rows, and PyTorch's own chunked operator."""

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from fusetune_core.types import Params, Problem
from fusetune_kernels._torch_compat import autocast_off
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.cross_entropy import arguments
from fusetune_kernels.ops.cross_entropy.arguments import Options, Results
from fusetune_kernels.ops.cross_entropy.chunks import Chunked

Tensor = torch.Tensor


def _rows(
    dtype: torch.dtype, options: Options, logits: Tensor, classes: Tensor, weights: Tensor | None, losses: Tensor
) -> None:
    smoothing, cap, classes = options.label_smoothing, options.softcap, classes[:, None]
    scores = logits.copy_(logits.to(dtype)) if logits.dtype != dtype else logits.to(losses.dtype)
    if cap is not None:
        scores.div_(cap).tanh_().mul_(cap)
    logs = scores.log_softmax(1)
    torch.mul(logs.gather(1, classes).squeeze(1), smoothing - 1, out=losses)
    if smoothing:
        losses.sub_(logs.mean(1), alpha=smoothing)
    if weights is None:
        return
    gradient = logs.exp_()
    gradient.scatter_(1, classes, gradient.gather(1, classes) - (1 - smoothing))
    if smoothing:
        gradient.sub_(smoothing / logits.shape[1])
    if cap is not None:
        gradient.mul_(scores.div_(cap).square_().neg_().add_(1))
    torch.mul(gradient, weights[:, None], out=logits)


def _operator(
    chunk: int, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad: Tensor | None, options: Options
) -> Results:
    """`F.linear_cross_entropy` gives its gradients only to autograd, so this makes a small graph of its own."""
    has_loss, *has = arguments.present(x, weight, bias, target, grad, options)
    # The hooks keep an enclosing checkpoint or offloading from seeing that graph.
    own_graph = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
    with torch.inference_mode(False), torch.enable_grad(), own_graph, autocast_off():
        leaves: list[Any] = [
            None if t is None else (t.clone() if t.is_inference() else t).detach().requires_grad_(wanted)
            for t, wanted in zip((x, weight, bias), has, strict=True)
        ]
        classes = target.reshape(-1).long()
        wrong = arguments.out_of_range(classes, len(weight), options)
        loss = functional.linear_cross_entropy(
            leaves[0].reshape(len(classes), -1), leaves[1], classes.masked_fill(wrong, 0), linear_bias=leaves[2],
            reduction="none" if options.reduction == "none" else "sum", ignore_index=options.ignore_index,
            options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None),
        )  # fmt: skip
        if (
            options.reduction == "mean"
        ):  # over no tokens, its own mean has NaN gradients where `cross_entropy` has zeros
            count = (classes != options.ignore_index).sum()
            loss, wrong = loss / count.clamp(min=1), wrong | (count == 0)
        wanted = [t for t, there in zip(leaves, has, strict=True) if there]
        found = iter(
            torch.autograd.grad(loss, wanted, None if grad is None else grad.reshape(loss.shape)) if wanted else ()
        )
    loss = loss.detach().masked_fill(wrong if options.reduction == "none" else wrong.any(), math.nan)
    loss.resize_(arguments.loss_shape(target, options))
    return loss if has_loss else None, *(next(found).contiguous() if there else None for there in has)


def prepare(problem: Problem, params: Params, x: Tensor, weight: Tensor, *rest: Any) -> Launch:
    if params["operator"]:
        return partial(_operator, params["chunk"])
    dtype = arguments.loss_dtype(x.dtype) if params["widen"] else x.dtype
    return Chunked(partial(_rows, x.dtype, rest[-1]), params["chunk"], dtype, len(weight), skips=x.is_cpu)
