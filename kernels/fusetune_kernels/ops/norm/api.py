"""The public functions and modules of RMSNorm and LayerNorm."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from fusetune_core.errors import InputError, unknown
from fusetune_kernels._torch_compat import autocasting, has_autocast_rule
from fusetune_kernels.ops.norm.arguments import ROUNDINGS, Options, working_dtype
from fusetune_kernels.ops.norm.description import LAYER_NORM, RMS_NORM
from fusetune_kernels.runtime.tensors import real_number, require_tensors

Tensor = torch.Tensor
if TYPE_CHECKING:
    _Output = Any  # a tensor, or with a residual two
else:
    _Output = Tensor  # TorchScript needs one type

# Python calls a bound method faster than it calls an object.
_layer_norm, _rms_norm = LAYER_NORM.__call__, RMS_NORM.__call__
_tuple = tuple.__new__  # a NamedTuple's constructor takes a tenth of a one-row call
# For each norm, the kinds of device on which autocast runs PyTorch's own operator in fp32.
_WIDENED = {
    centered: tuple(kind for kind in ("cuda", "xpu", "mps") if has_autocast_rule(name, kind))
    for centered, name in ((False, "rms_norm"), (True, "layer_norm"))
}


@overload
def fused_rms_norm_fn(
    x: Tensor, weight: Tensor | None, eps: float | None = ..., *, residual: None = ..., rounding: str = ...
) -> Tensor: ...
@overload
def fused_rms_norm_fn(
    x: Tensor, weight: Tensor | None, eps: float | None = ..., *, residual: Tensor, rounding: str = ...
) -> tuple[Tensor, Tensor]: ...
def fused_rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    eps: float | None = 1e-6,
    *,
    residual: Tensor | None = None,
    rounding: str = "once",
) -> Tensor | tuple[Tensor, Tensor]:
    """Divides `x` by its root mean square over the axes that `weight` has (the last, if it is None), and scales it.

    With a `residual` it normalises `x + residual`, and returns the output and that sum. With n the normalised value in
    fp32, `rounding` is "once" for round(n * w), "llama" for round(n) * w, or "gemma" for round(n * (1 + w)). An `eps`
    of None means what it does to `F.rms_norm`.
    """
    usual = residual is None and type(eps) is float and isinstance(x, Tensor) and isinstance(weight, Tensor)
    if usual and x.is_cpu and not is_dynamo_compiling():  # two more calls would cost a row's arithmetic
        options = _tuple(Options, (False, weight.shape, eps, rounding, False))  # type: ignore[union-attr]
        return _rms_norm(x, weight, None, None, None, None, options)[0]
    return rms_norm(x, None, weight, eps, residual, rounding)


def rms_norm(
    x: Tensor, shape: Any, weight: Any, eps: float | None, residual: Any = None, rounding: str = "once"
) -> Any:
    """`fused_rms_norm_fn` with the normalised axes given, so that there can be several and no weight."""
    if not (isinstance(x, Tensor) and (weight is None or isinstance(weight, Tensor))):
        require_tensors(x=x, weight=weight)
    if residual is not None:
        require_tensors(residual=residual)
        if residual.dtype != x.dtype and x.is_floating_point() and residual.is_floating_point():
            dtype = torch.promote_types(x.dtype, residual.dtype)
            x, residual = x.to(dtype), residual.to(dtype)
    if shape is None:
        shape = x.shape[-1:] if weight is None else weight.shape
    elif not isinstance(shape, tuple):
        shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if eps is None:
        eps = torch.finfo(working_dtype(x)).eps
    return _norm(False, x, weight, None, residual, shape, eps, rounding)


def fused_layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`F.layer_norm`: gives the last axes of `x` mean 0 and variance 1, then scales and shifts them."""
    if not (
        isinstance(x, Tensor)
        and (weight is None or isinstance(weight, Tensor))
        and (bias is None or isinstance(bias, Tensor))
    ):
        if isinstance(weight, float):
            raise TypeError(f"weight must be a tensor, not {weight}. apex takes eps third; here write eps={weight}")
        require_tensors(x=x, **{name: each for name, each in (("weight", weight), ("bias", bias)) if each is not None})
    if not isinstance(normalized_shape, tuple):
        if isinstance(normalized_shape, Tensor):
            raise TypeError("normalized_shape must be sizes, not a tensor. It comes second, before weight and bias")
        normalized_shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if type(eps) is float and x.is_cpu and not is_dynamo_compiling():  # one more call would cost a row's arithmetic
        options = _tuple(Options, (True, normalized_shape, eps, "once", False))
        return _layer_norm(x, weight, bias, None, None, None, options)[0]
    return _norm(True, x, weight, bias, None, normalized_shape, eps, "once")


def _norm(centered: bool, x: Tensor, weight: Any, bias: Any, residual: Any, shape: Any, eps: Any, rounding: str) -> Any:
    """Returns the output, or with a residual the output and the sum."""
    if type(eps) is not float:
        if isinstance(eps, bool):
            raise InputError(f"eps must be a number from 0, not {eps!r}")
        eps = real_number("eps", eps, "a number from 0")
    if not x.is_cpu and autocasting() and is_widened(centered, x, rounding):
        total = x if residual is None else x + residual
        weight, bias = (each if each is None else each.float() for each in (weight, bias))
        out = _norm(centered, total.float(), weight, bias, None, shape, eps, rounding)
        return out if residual is None else (out, total)
    fields = centered, shape, eps, rounding, False
    options = Options(*fields) if is_dynamo_compiling() else _tuple(Options, fields)
    results = (_layer_norm if centered else _rms_norm)(x, weight, bias, residual, None, None, options)
    return results[0] if residual is None else results[:2]


def is_widened(centered: bool, x: Tensor, rounding: str) -> bool:
    """Whether PyTorch's operator would run in fp32 here. A model's own formula keeps its dtypes under autocast."""
    kind, half = x.device.type, x.dtype in (torch.bfloat16, torch.float16)
    return kind in _WIDENED[centered] and torch.is_autocast_enabled(kind) and rounding == "once" and half


class FusedRMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on the fused kernel. With Gemma's rounding the weight starts at zero."""

    def __init__(
        self,
        dim: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        rounding: str = "once",
    ) -> None:
        if rounding not in ROUNDINGS:
            raise unknown("rounding", rounding, ROUNDINGS)
        self.rounding = rounding
        super().__init__(list(dim) if isinstance(dim, Sequence) else dim, eps, elementwise_affine, device, dtype)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 0.0 if self.rounding == "gemma" else 1.0)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> _Output:
        if torch.jit.is_scripting() or (isinstance(x, Tensor) and x.is_nested):
            if residual is not None:
                raise ValueError("in TorchScript or with nested tensors, add the residual to x before the call")
            return self._unfused(x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, residual, self.rounding)

    def _unfused(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight is None or self.rounding == "once":
            return torch.rms_norm(x, self.normalized_shape, weight, self.eps)
        if self.rounding == "llama":
            return torch.rms_norm(x, self.normalized_shape, None, self.eps) * weight
        wide = torch.promote_types(x.dtype, torch.float32)
        return torch.rms_norm(x.to(wide), self.normalized_shape, 1 + weight.to(wide), self.eps).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rounding={self.rounding}"


class FusedLayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on the fused kernel."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() or (isinstance(input, Tensor) and input.is_nested):
            return torch.nn.functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        return fused_layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


# torch.fx cannot follow a call's checks, so it records the modules' calls whole.
torch.fx.wrap("rms_norm")
torch.fx.wrap("fused_layer_norm")
