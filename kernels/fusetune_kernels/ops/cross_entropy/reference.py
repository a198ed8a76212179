"""Linear cross-entropy in plain PyTorch. It defines the result, and holds all the logits."""

import torch
from torch.nn import functional

from fusetune_kernels._torch_compat import autocast_off
from fusetune_kernels.ops.cross_entropy import arguments
from fusetune_kernels.ops.cross_entropy.arguments import Options, Results

Tensor = torch.Tensor


def token_weights(kept: Tensor, grad: Tensor | None, options: Options, dtype: torch.dtype) -> Tensor:
    """The gradient of each token's own loss. Without `grad`, that of the reduced loss is 1."""
    each = kept.new_ones((), dtype=dtype) if grad is None else grad.to(dtype).reshape(-1)
    return torch.where(kept, each / kept.sum().clamp(min=1) if options.reduction == "mean" else each, 0)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad: Tensor | None, options: Options
) -> Results:
    has_loss, *has = arguments.present(x, weight, bias, target, grad, options)
    wide, smoothing, cap = arguments.loss_dtype(x.dtype), options.label_smoothing, options.softcap
    rows, classes = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1).long()
    with autocast_off():
        logits = functional.linear(rows, weight, bias).to(wide)
        if cap is not None:
            logits = cap * torch.tanh(logits / cap)
        loss = None
        if has_loss:
            loss = functional.cross_entropy(
                logits, classes, ignore_index=options.ignore_index, reduction=options.reduction,
                label_smoothing=smoothing,
            ).reshape(arguments.loss_shape(target, options))  # fmt: skip
        if not any(has):
            return loss, None, None, None

        chosen = torch.arange(weight.shape[0], device=x.device) == classes[:, None]
        d_logits = logits.softmax(1) - (1 - smoothing) * chosen.to(wide) - smoothing / weight.shape[0]
        d_logits = d_logits * token_weights(classes != options.ignore_index, grad, options, wide)[:, None]
        if cap is not None:
            d_logits = d_logits * (1 - (logits / cap).square())
        dtype = arguments.gradient_dtype(x.dtype, grad)
        return (
            loss,
            (d_logits @ weight.to(wide)).reshape(x.shape).to(dtype) if has[0] else None,
            (d_logits.T @ rows.to(wide)).to(dtype) if has[1] else None,
            d_logits.sum(0).to(dtype) if has[2] else None,
        )
