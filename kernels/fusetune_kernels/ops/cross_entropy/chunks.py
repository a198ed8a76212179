"""The loop over chunks of tokens that every implementation shares: PyTorch's matmuls around a kernel for the rows.

`rows(logits, classes, weights, losses)` writes each row's loss. Unless `weights` is None, it also replaces the row with
the gradient of `weight * loss`. It is given only valid classes, and rounds widened logits to the inputs' dtype.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusetune_kernels._torch_compat import autocast_off
from fusetune_kernels.backends.layouts import dense_strides
from fusetune_kernels.backends.pages import allocator, huge_page_choices
from fusetune_kernels.ops.cross_entropy import arguments
from fusetune_kernels.ops.cross_entropy.arguments import Options, Results
from fusetune_kernels.ops.cross_entropy.reference import token_weights

Tensor = torch.Tensor
Rows = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]

_FP16_PEAK = 2.0**15  # the logits' gradients are scaled to at most this, so that small probabilities survive in fp16
_SLICE = 1 << 20  # elements of a half-precision product that are added to fp32 sums at once


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    advise = huge_page_choices(math.prod(shape) * dtype.itemsize)[-1]
    return allocator(shape, dense_strides(shape, range(len(shape))), dtype, advise)()


def _cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    return t if t.dtype == dtype else _empty(t, tuple(t.shape), dtype).copy_(t)


def _has_fp32_results(t: Tensor) -> bool:
    """PyTorch has `out_dtype` only on a GPU, for bf16 only from Ampere on, and not with fp16 accumulation."""
    if not t.is_cuda:
        return False
    if t.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(t.device) >= (8, 0)


def _product(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """Writes or adds `a @ b` to `out`, which may be fp32 where they are not."""
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(add))
    elif _has_fp32_results(a):
        torch.addmm(out, a, b, out_dtype=torch.float32, beta=int(add), out=out)
    elif a.dtype == torch.float16:  # the product would overflow
        out.addmm_(a.float(), b.float(), beta=int(add))
    else:
        step = max(_SLICE // max(out.shape[1], 1), 1)
        for sums, part in zip(out.split(step), a.split(step), strict=True):
            (sums.add_ if add else sums.copy_)(part @ b)


@dataclass(frozen=True)
class Chunked:
    """A launch."""

    rows: Rows
    chunk: int  # the most tokens whose logits exist at once
    dtype: torch.dtype  # of the matmuls
    stride: int  # between rows of the logits
    skips: bool  # whether to leave ignored tokens out, which takes reading the targets

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad: Tensor | None, options: Options
    ) -> Results:
        has_loss, *has = arguments.present(x, weight, bias, target, grad, options)
        tokens, vocabulary, wide = target.numel(), len(weight), arguments.loss_dtype(x.dtype)
        inputs, given = x.reshape(tokens, x.shape[-1]), target.reshape(-1).long()
        kept, classes = given != options.ignore_index, given.clamp(0, vocabulary - 1)
        weights = token_weights(kept, grad, options, wide) if any(has) else None
        places = kept.nonzero().squeeze(1) if self.skips and not kept.all() else None
        if places is not None:
            inputs, classes = inputs.index_select(0, places), classes[places]
            weights = None if weights is None else weights[places]
        unit = None
        if weights is not None and self.dtype == torch.float16 and len(weights):
            unit = weights.abs().amax().clamp(min=1e-30) / _FP16_PEAK
            weights = weights / unit

        with autocast_off():
            losses, gradients = self._loop(inputs, weight, bias, classes, weights, has)

        dtype = arguments.gradient_dtype(x.dtype, grad)
        dx, d_weight, d_bias = (
            None if t is None else _cast(t if unit is None else t.mul_(unit), dtype) for t in gradients
        )
        if places is not None:
            losses = losses.new_zeros(tokens).index_copy_(0, places, losses)
            dx = None if dx is None else dx.new_zeros(tokens, dx.shape[1]).index_copy_(0, places, dx)
        loss = None
        if has_loss:  # `resize_` keeps the values. Autograd would forbid changing a view in place
            losses = losses.masked_fill_(~kept, 0).masked_fill_(
                arguments.out_of_range(given, vocabulary, options), math.nan
            )
            loss = losses.resize_(target.shape) if options.reduction == "none" else losses.sum()
            loss = loss / kept.sum() if options.reduction == "mean" else loss
        return loss, None if dx is None else dx.resize_(x.shape), d_weight, d_bias

    def _loop(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor, weights: Tensor | None, has: list[bool]
    ) -> tuple[Tensor, Results]:
        """Each token's loss, and the three gradients. The logits and a widened weight are freed when it returns."""
        (tokens, hidden), vocabulary, wide = x.shape, len(weight), arguments.loss_dtype(x.dtype)
        losses = _empty(x, (tokens,), wide)
        dx = _empty(x, (tokens, hidden), wide if self.dtype == torch.float16 else self.dtype) if has[0] else None
        d_weight = _empty(x, (vocabulary, hidden), wide) if has[1] else None
        d_bias = x.new_zeros(vocabulary, dtype=wide) if has[2] else None
        if not tokens:
            return losses, (dx, None if d_weight is None else d_weight.zero_(), d_bias)

        weight = _cast(weight, self.dtype)
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.to(self.dtype).contiguous()
        # Chunks of about one size, so that the last is no sliver. Each starts on an aligned address.
        step = min(-(-tokens // (16 * -(-tokens // self.chunk))) * 16, self.chunk, tokens)
        buffer = _empty(x, (step, self.stride), self.dtype)
        for start in range(0, tokens, step):
            span = slice(start, start + step)
            part = x[span].to(self.dtype).contiguous()
            logits = buffer[: len(part), :vocabulary]
            if bias is None:
                torch.mm(part, weight.T, out=logits)
            else:
                torch.addmm(bias, part, weight.T, out=logits)
            self.rows(logits, classes[span], None if weights is None else weights[span], losses[span])
            if dx is not None:
                _product(dx[span], logits, weight, add=False)
            if d_weight is not None:
                _product(d_weight, logits.T, part, add=start > 0)
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=wide)
        return losses, (dx, d_weight, d_bias)
