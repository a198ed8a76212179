"""The norms in plain PyTorch. They define the result, rounding included, and are differentiable to any order."""

from collections.abc import Callable
from typing import Any

import torch

from fusetune_kernels.ops.norm.arguments import Options, output_dtype, stats_shape, working_dtype

Tensor = torch.Tensor
Moments = tuple[Tensor | None, Tensor]  # each row's mean and reciprocal deviation, shaped to broadcast against x


def normalized_axes(options: Options) -> tuple[int, ...]:
    return tuple(range(-len(options.shape), 0))


def moments(x: Tensor, options: Options) -> Moments:
    wide, axes = x.to(working_dtype(x)), normalized_axes(options)
    mean = wide.mean(axes, keepdim=True) if options.centered else None
    return mean, torch.rsqrt((wide if mean is None else wide - mean).pow(2).mean(axes, keepdim=True) + options.eps)


def pack(x: Tensor, found: Moments, options: Options) -> Tensor:
    return torch.stack([each for each in found if each is not None]).reshape(stats_shape(x, options))


def unpack(x: Tensor, stats: Tensor, options: Options) -> Moments:
    shaped = stats.reshape(len(stats), *x.shape[: -len(options.shape)], *[1] * len(options.shape))
    return shaped[0] if options.centered else None, shaped[-1]


def _normalized(x: Tensor, found: Moments) -> Tensor:
    mean, rstd = found
    return (x if mean is None else x - mean) * rstd


def _scale(weight: Tensor, like: Tensor, options: Options) -> Tensor:
    return 1 + weight.to(like.dtype) if options.rounding == "gemma" else weight


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, found: Moments, options: Options) -> Tensor:
    n = _normalized(x, found)
    if options.rounding == "llama":
        n = n.to(x.dtype)
    if weight is not None:
        n = n * _scale(weight, n, options)
    if bias is not None:
        n = n + bias
    return n.to(output_dtype(x.dtype, None if weight is None else weight.dtype, options.rounding))


def backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    added: Tensor | None,
    grad: Tensor,
    found: Moments,
    options: Options,
    row_means: Callable[[list[Tensor]], list[Tensor]] | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`row_means` averages tensors over the normalised axes, for when other ranks hold parts of each row."""
    n = _normalized(x, found)
    grad = grad.to(torch.promote_types(n.dtype, grad.dtype))
    scaled = grad if weight is None else grad * _scale(weight, n, options)
    terms = [scaled * n, scaled] if options.centered else [scaled * n]
    means = row_means(terms) if row_means else [each.mean(normalized_axes(options), keepdim=True) for each in terms]
    dx = ((scaled - means[1] if options.centered else scaled) - n * means[0]) * found[1]
    by_rows, d_weight, d_bias = (stats_shape(x, options)[1], *x.shape[-len(options.shape) :]), None, None
    if options.training and weight is not None:
        d_weight = (
            (grad * (n.to(x.dtype) if options.rounding == "llama" else n)).reshape(by_rows).sum(0).to(weight.dtype)
        )
    if options.training and bias is not None:
        d_bias = grad.reshape(by_rows).sum(0).to(bias.dtype)
    return (dx if added is None else dx + added).to(x.dtype), d_weight, d_bias


def norm(x: Tensor, weight: Any, bias: Any, added: Any, grad: Any, stats: Any, options: Options) -> tuple[Any, ...]:
    """Either pass, as `arguments.py` describes it, in any layout."""
    if grad is not None:
        return backward(x, weight, bias, added, grad, unpack(x, stats, options), options)
    total = None if added is None else x + added
    x = x if total is None else total
    found = moments(x, options)
    return forward(x, weight, bias, found, options), total, pack(x, found, options) if options.training else None
